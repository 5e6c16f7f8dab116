"""Steps that share a GPU. Ray is only told that it has one, and NVML is a stand-in."""

import json
import os
from dataclasses import replace

import pytest

import plait
from plait.api.composition import App
from plait.errors import StepError
from plait.pipelines.planning.manifest import Cluster
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.scheduler import task_for
from plait.services.cluster import connected
from plait.services.gpu_sharing import Gpus, GpuSharing
from plait.services.launch import open_store
from tests.conftest import ROOT
from tests.launching import TINY, run_inline

GIB = 2**30
ONE = Gpus(count=1, bytes=80 * GIB, cpus=16, host_bytes=100 * GIB)


@pytest.mark.parametrize(
    ("gpus", "peak_gb", "steps", "sharers"),
    [
        (ONE, 0.1, 16, 16),
        (ONE, 0.1, 100, 16),  # Each needs a CPU.
        (ONE, 0.1, 3, 3),
        (ONE, 12, 16, 5),
        (ONE, 32, 16, 1),
        (ONE, 500, 16, 1),
        (replace(ONE, count=4), 0.1, 4, 1),
        (replace(ONE, count=4), 0.1, 9, 3),
        (replace(ONE, host_bytes=9 * GIB), 1, 16, 3),
    ],
)
def test_as_many_share_as_fit_and_would_otherwise_wait(gpus, peak_gb, steps, sharers):
    assert gpus.sharers(peak_gb * GIB, steps) == sharers


class Failing(list):
    """An executor whose every task ends in one error."""

    def __init__(self, error):
        self.error = error

    def submit(self, task, concurrent_steps):
        self.append(task)

    def poll(self, deliver):
        deliver(self[-1].key.digest, self.error)


def test_training_and_scoring_get_a_part_and_only_want_of_memory_is_tried_again(folder):
    done = run_inline(*TINY, "train.steps=2")

    def task(name, *overrides):
        plan = compile_plan(App().compose([*TINY, "train.steps=2", "backend=cuda", *overrides]))
        return task_for(plan, name, done.records, open_store(plan))

    def submitted(task, error="diverged"):
        sharing, news = GpuSharing(inner := Failing(StepError(error)), find=lambda: ONE), []
        sharing.submit(task, 3)
        sharing.poll(lambda key, each: news.append(each))
        assert (news == [inner.error]) == (len(inner) == 1)
        return [(each.planned.resources.gpus, each.memory_share) for each in inner]

    third, train = (0.3333, pytest.approx(1 / 3 - 1 / 80)), task("train")
    assert submitted(train) == submitted(task("bench")) == [third]
    assert submitted(train, "OutOfMemoryError: CUDA out of memory.") == [third, (None, None)]
    large = "train.batch_size=4000000"
    assert submitted(task("train", large, "train.micro_batch_size=auto")) == [(None, None)]
    assert submitted(task("train", large, "train.micro_batch_size=8")) == [third]
    assert submitted(task("train", "+steps.train.resources.gpus=1"), "out of memory") == [(1, None)]


NVML = """
from types import SimpleNamespace
NVMLError, NVML_COMPUTEMODE_DEFAULT = OSError, 0
nvmlInit, nvmlDeviceGetCount, nvmlDeviceGetHandleByIndex = lambda: None, lambda: 1, int
nvmlDeviceGetComputeMode = lambda card: 0
nvmlDeviceGetMemoryInfo = lambda card: SimpleNamespace(total=12 * 2**30)
"""
STEP = """
import os, pathlib, time, plait, ray

@plait.step("test.meet")
class Meet(plait.Step):
    uses_backend = True
    def peak_bytes(self, setting, inputs):
        return 2**20
    def run(self, context):
        gpus = ray.get_runtime_context().get_assigned_resources()["GPU"]
        pathlib.Path(f"here-{context.seed}").touch()
        while len(list(pathlib.Path().glob("here-*"))) < 2:  # So both run at once.
            time.sleep(0.05)
        if context.seed == 2 and gpus < 1:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        memory = float(os.environ.get("XLA_CLIENT_MEM_FRACTION", 1))
        context.report({"validation/loss": 0, "gpus": gpus, "memory": memory})
"""


@pytest.mark.long
def test_ray_runs_two_on_one_gpu_and_then_alone_the_one_that_ran_out(project, monkeypatch):
    (stand_ins := project / "stand_ins").mkdir()
    (stand_ins / "pynvml.py").write_text(NVML)
    (stand_ins / "jax_plugins.py").touch()
    monkeypatch.syspath_prepend(stand_ins)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (stand_ins, ROOT))))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": 1, "memory": 16 * GIB}))
    (project / "meet.py").write_text(STEP)
    (project / "conf/pipeline").mkdir(parents=True)
    manifest = json.dumps({"imports": ["meet"], "steps": {"meet": {"op": "test.meet"}}})
    (project / "conf/pipeline/mine.yaml").write_text(f"# @package _global_\n{manifest}")
    with connected(Cluster(cpus=2)):
        sweep = plait.run("pipeline=mine backend=xla backend.device=gpu seed=1,2", multirun=True)
    found = [(trial["metrics"]["gpus"], trial["metrics"]["memory"]) for trial in sweep["trials"]]
    assert found == [(0.5, pytest.approx(5 / 12)), (1, 1)]
