"""The processes of steps. Where Ray is told of two GPUs, no step touches them."""

import json

import psutil
import pytest

import plait
from plait.pipelines.planning.manifest import Cluster
from plait.services.cluster import connected
from tests.launching import wait_for

PLACED = """
import os, plait

@plait.step("test.process")
class Process(plait.Step):
    name: str
    def run(self, context, after=None):
        context.report({self.name: os.getpid()})
"""


@pytest.fixture
def two_gpus(project, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": 2}))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with connected(Cluster(cpus=1)):
        yield


def test_a_step_with_a_gpu_has_a_new_process_that_ends_with_it(project, two_gpus):
    (project / "placed.py").write_text(PLACED)
    steps, before = {}, {}
    for name, gpus in (("a", 0), ("b", 1), ("c", 1), ("d", 0)):
        step = {"op": "test.process", "config": {"name": name}, "resources": {"gpus": gpus}}
        steps[name], before = step | {"in": before}, {"after": name}
    (project / "conf/pipeline").mkdir(parents=True)
    manifest = json.dumps({"imports": ["placed"], "steps": steps})
    (project / "conf/pipeline/mine.yaml").write_text(f"# @package _global_\n{manifest}")
    metrics = plait.run("pipeline=mine")["metrics"]
    a, b, c, d = (int(metrics[f"{name}/{name}"]) for name in steps)
    assert len({a, b, c}) == 3 and d not in (b, c)
    wait_for(lambda: not psutil.pid_exists(b) and not psutil.pid_exists(c), 60)
    assert psutil.pid_exists(d)


MKL_MODE = """
import ctypes, pathlib, plait

@plait.step("test.mkl")
class Mode(plait.Step):
    uses_backend = True
    def run(self, context):
        import torch
        library = ctypes.CDLL(str(pathlib.Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
        dynamic = library.mkl_serv_get_dynamic()
        context.report({"threads": torch.get_num_threads(), "dynamic": dynamic})
"""


@pytest.mark.long
def test_a_warm_worker_gains_its_threads_and_keeps_mkl_s_dynamic_mode(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (project / "mode.py").write_text(MKL_MODE)
    (project / "conf/pipeline").mkdir(parents=True)
    manifest = json.dumps({"imports": ["mode"], "steps": {"mkl": {"op": "test.mkl"}}})
    (project / "conf/pipeline/mine.yaml").write_text(f"# @package _global_\n{manifest}")
    metrics = plait.run("pipeline=mine cluster.cpus=2")["metrics"]
    assert metrics["dynamic"] == 1
    assert metrics["threads"] == min(2, psutil.cpu_count(logical=False))
