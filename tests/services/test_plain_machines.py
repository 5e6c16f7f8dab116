"""`plait cluster`, in a network namespace of its own, so that no port is open to anything else."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plait.cli import main
from tests.cluster import ROOT, kill_tree
from tests.launching import TINY, wait_for
from tests.servers import program

HOST, WORKER = "10.77.0.1", "10.77.0.2"
HELD = """
import os, pathlib, time
from plait.pipelines.training.loop import Loop

def slowly(self, update, lr, update_now=Loop._update):
    if os.environ.get("NODE") == "first":
        pathlib.Path.home().joinpath("reached").write_text(str(update))
        time.sleep(1)
    update_now(self, update, lr)

Loop._update = slowly
"""


def test_a_node_without_a_token_does_not_start(folder, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(folder))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_AUTH_MODE"):
        monkeypatch.delenv(name, raising=False)
    assert main(["cluster", "join", "127.0.0.1:9"]) == 2
    assert "does not have the cluster's token" in capsys.readouterr().err
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    assert main(["cluster", "start"]) == 2


@pytest.fixture
def start(project):
    """Starts `plait` inside the namespace. Its output goes to the file `log`."""
    addresses = " && ".join(f"ip address add {each}/32 dev lo" for each in (HOST, WORKER))
    setup = f"{program('ip')} link set lo up && {addresses} && echo && cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [subprocess.Popen([program("unshare"), "--net", "sh", "-c", setup], **pipes)]
    if not started[0].stdout.readline():
        pytest.skip("cannot make a network namespace")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(project), "PYTHONPATH": str(ROOT)}

    def start(log, *arguments, **variables):
        inside = ["nsenter", f"--net=/proc/{started[0].pid}/ns/net", sys.executable, "-m", "plait"]
        with open(log, "w") as out:
            options = {"env": env | variables, "stdout": out, "stderr": out}
            started.append(subprocess.Popen([*inside, *arguments], **options))
        return started[-1]

    yield start
    for process in started:
        kill_tree(process.pid)
        process.communicate()


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_worker_that_gets_sigterm_lets_its_training_go_on_at_another(project, start):
    def said(log, words, process):
        assert process.poll() is None or words in Path(log).read_text(), Path(log).read_text()
        return words in Path(log).read_text()

    (project / "held.py").write_text(HELD)
    small = "--object-store-memory=100000000"
    head = start("head", "cluster", "start", "--num-cpus=0", f"--node-ip-address={HOST}", small)
    wait_for(lambda: said("head", "block forever", head), 600)
    assert (project / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
    join = ["cluster", "join", f"{HOST}:6379", "--num-cpus=1", f"--node-ip-address={WORKER}", small]
    first = start("first", *join, NODE="first")
    wait_for(lambda: said("first", "block forever", first), 600)

    submit = ["submit", "--address=127.0.0.1:8265", *TINY, "train.steps=500", "imports=[held.py]"]
    assert start("refused", *submit, RAY_AUTH_TOKEN="0" * 64).wait() == 2
    job = start("job", *submit, "train.eval_every=0")
    wait_for(lambda: said("job", "[train] 1/500", job), 600)
    first.terminate()
    first.wait(300)
    start("second", *join)
    assert job.wait() == 0, Path("job").read_text()
    resumed = re.search(r"going on from update (\d+)", Path("job").read_text())
    assert resumed[1] == Path("reached").read_text() and "died" not in Path("job").read_text()
