"""Slurm jobs: the batch script against stand-ins, and a whole run on Debian's Slurm on loopback."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

import plait
from plait.pipelines.artifacts import digest_file
from plait.services.slurm import SlurmJob
from tests.launching import TINY, wait_for
from tests.ports import free_port
from tests.servers import Server, program

SAVES_ON_SIGTERM = """#!/bin/sh
trap 'sleep 0.3; echo saved >>events; exit 143' TERM
printf '%s\\n' "$@" >arguments
while :; do sleep 0.05; done
"""
CRAWLING = """
import os, time
from plait.pipelines.training.loop import Loop

def slowly(self, update, lr, update_now=Loop._update):
    time.sleep(0 if os.environ.get("SLURM_RESTART_COUNT") else 1)
    update_now(self, update, lr)

if "RAY_RAYLET_PID" in os.environ:
    Loop._update = slowly
"""


@pytest.mark.parametrize(
    ("sent", "events"), [(signal.SIGUSR1, "saved\nrequeue 7\n"), (signal.SIGTERM, "saved\n")]
)
def test_the_script_waits_for_the_save_and_requeues_only_at_the_limit(
    folder, monkeypatch, sent, events
):
    for name, text in {
        "sbatch": "#!/bin/sh\ncat >script; echo 7",
        "scontrol": '#!/bin/sh\necho "$@" >>events',
        "python": SAVES_ON_SIGTERM,
    }.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    awkward = """name='$(touch x); "a" {b}'"""
    assert SlurmJob.submit("job", [awkward], [], 60, {}).id == "7"
    script = subprocess.Popen(["sh", "script"], env=os.environ | {"SLURM_JOB_ID": "7"})
    wait_for(lambda: Path("arguments").exists() and awkward in Path("arguments").read_text())
    script.send_signal(sent)
    assert script.wait() == 143 and Path("events").read_text() == events


@pytest.fixture
def slurm(monkeypatch):
    munged, slurmctld, slurmd = map(program, ("munged", "slurmctld", "slurmd"))
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, ExitStack() as running:
        folder, host, user = Path(name), socket.gethostname().split(".")[0], getpass.getuser()
        (key := folder / "key").touch(0o600)
        key.write_bytes(os.urandom(64))
        (folder / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            AuthInfo=socket={folder}/munge,cred_expire=10
            SlurmUser={user}
            SlurmdUser={user}
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/controller.pid
            SlurmdPidFile={folder}/node.pid
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SchedulerParameters=sched_interval=2
            SlurmdParameters=config_overrides
            NodeName={host} NodeAddr=127.0.0.1 CPUs=2
            PartitionName=all Nodes=ALL Default=YES
        """)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def says(command, word):
            if word not in subprocess.run(command, capture_output=True, text=True).stdout:
                raise OSError

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed")]
        for command, ready in (
            (
                [munged, "-Ff", f"--socket={folder}/munge", f"--key-file={key}", *files],
                (folder / "munge").stat,
            ),
            ([slurmctld, "-D"], lambda: says(["scontrol", "ping"], "UP")),
            ([slurmd, "-D"], lambda: says(["sinfo"], "idle")),
        ):
            running.enter_context(Server(command, ready, folder).running())
        yield


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_job_saves_before_its_limit_is_requeued_and_ends_at_the_same_bits(
    project, slurm, start_plait
):
    (project / "crawling.py").write_text(CRAWLING)
    run = [*TINY, "train.steps=400", "train.eval_every=200", "model.dropout=0.1"]
    limit = ["--sbatch=--time=3 --cpus-per-task=1", "--grace=60"]
    job = start_plait("submit", "--slurm", *limit, *run, "imports=[crawling.py]")
    out, err = job.communicate()
    assert job.returncode == 0 and out.endswith("COMPLETED\n"), out + err
    saved = re.search(r"saved update (\d+)", out)[1]
    assert "goes back into the queue" in out and f"going on from update {saved}" in out
    *_, before, last = (json.loads(Path(p).read_text()) for p in re.findall(r"result +(/.*)", out))
    assert last["resumed_from"] == before["run_id"]
    alone = plait.run([*run, "store=alone", "cluster.cpus=1"])  # With as many threads.
    weights = (Path(each["steps"]["train"]["path"], "model.safetensors") for each in (alone, last))
    assert len({digest_file(file) for file in weights}) == 1
