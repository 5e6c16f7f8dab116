"""The real command under the signals of a terminal and of a job scheduler."""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from plait.pipelines.checkpoints.checkpoint import Checkpoint
from tests.launching import TINY, wait_for

LONG = [*TINY, "model.dropout=0.2", "train.steps=1500", "train.log_every=50"]
LONG += ["train.eval_every=500", "checkpoint.every=0", "tracking.log_model=false"]


def until_it_trains(process):
    assert any("tokens/s" in line for line in process.stdout), process.stderr.read()


def signal_everything(process, number):
    """As Slurm and systemd do."""
    root = psutil.Process(process.pid)
    for each in [*root.children(recursive=True), root]:
        each.send_signal(number)


def saved_by(process, status):
    out, err = process.communicate()
    assert process.returncode == status, err
    assert err == "saving a checkpoint first; press Ctrl-C to leave without it\ninterrupted\n"
    found = re.search(r"\[train\] saved update ([\d,]+); to go on, give the same command", out)
    return int(found[1].replace(",", ""))


def trained(project):
    result = json.loads(max(project.glob("outputs/*/*/result.json")).read_text())
    return Path(result["steps"]["train"]["path"], "model.safetensors").read_bytes()


@pytest.mark.long
@pytest.mark.parametrize(
    "placement", [["cluster.cpus=1"], ["train.workers=2", "train.strategy=fsdp"]], ids=["1", "2"]
)
def test_each_signal_saves_and_the_run_ends_at_the_same_bits(project, start_plait, placement):
    command, reached = ["run", *LONG, *placement], [0]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        until_it_trains(process := start_plait(*command))
        signal_everything(process, number)
        reached.append(saved_by(process, 128 + number))
    assert reached == sorted(set(reached))
    assert f"going on from update {reached[-1]}" in start_plait(*command).communicate()[0]
    resumed = trained(project)
    assert "going on" not in start_plait(*command, "cache=false").communicate()[0]
    assert trained(project) == resumed


@pytest.mark.long
def test_a_worker_that_is_told_to_end_saves_and_is_started_again(project, start_plait):
    until_it_trains(process := start_plait("run", *LONG, "cluster.retries=0"))
    ours = psutil.Process(process.pid).children(recursive=True)
    (worker,) = (each for each in ours if " ".join(each.cmdline()).strip().endswith(": train"))
    worker.terminate()
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "told to end" in out
    assert "going on from update" in out


def test_it_saves_although_nobody_reads_its_output_any_more(project, start_plait):
    until_it_trains(process := start_plait("run", *LONG, "cluster=none"))
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 129
    process.stdout = process.stderr = None
    (saved,) = project.glob(".plait/store/checkpoints/*/update-*")
    assert 0 < Checkpoint.open(saved).position.update < 1500


SLOW_DISK = """
import pathlib, time
from plait.pipelines.checkpoints import parts

def stall(*arguments):
    pathlib.Path("saving").touch()
    time.sleep(600)

parts.write_blocks = stall
"""


def test_a_second_ctrl_c_leaves_at_once_and_a_second_sigterm_does_not(project, start_plait):
    (project / "slow_disk.py").write_text(SLOW_DISK)
    until_it_trains(process := start_plait("run", *LONG, "cluster=none", "imports=[slow_disk]"))
    process.terminate()
    wait_for((project / "saving").exists)
    process.terminate()
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(process.pid).wait(1)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 143
    assert not list(project.glob(".plait/store/checkpoints/*/*"))
