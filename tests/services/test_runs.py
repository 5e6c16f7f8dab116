"""Whole runs on real Ray, as real MLflow records them."""

import json
import subprocess
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import plait
from plait.errors import InputError, StepError
from tests.launching import TINY, states

pytestmark = pytest.mark.usefixtures("ray_cluster", "project")


def history(mlflow, run_id, key):
    return sorted((point.step, point.value) for point in mlflow.get_metric_history(run_id, key))


def only_run(mlflow):
    (run,) = mlflow.search_runs([mlflow.get_experiment_by_name("plait").experiment_id])
    return run


def test_a_run_lands_in_mlflow_and_its_rerun_is_replayed(mlflow, project):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()

    first = plait.run(TINY)
    assert set(states(first).values()) == {"ran"}
    assert json.loads(next(project.glob("outputs/*/*/result.json")).read_text()) == first
    assert (Path(first["steps"]["train"]["path"]) / "model.safetensors").is_file()
    run = mlflow.get_run(first["run_id"])
    assert run.info.status == "FINISHED"
    assert run.data.params["optimizer.lr"] == "0.001"
    assert run.data.tags["mlflow.source.git.commit"] == commit
    assert run.data.tags["version.torch"].startswith("2.")
    assert run.data.tags["steps.train.device"] == "cpu"
    assert {name: run.data.metrics[name] for name in first["metrics"]} == first["metrics"]
    losses = history(mlflow, first["run_id"], "train/loss")
    assert [step for step, _ in losses] == list(range(1, 11))
    manifest = OmegaConf.load(mlflow.download_artifacts(first["run_id"], "manifest.yaml"))
    assert manifest.steps.train.base.optimizer.beta2 == 0.99

    again = plait.run(TINY)
    assert set(states(again).values()) == {"cached"}
    assert again["metrics"] == first["metrics"]
    assert history(mlflow, again["run_id"], "train/loss") == losses
    assert mlflow.get_run(again["run_id"]).data.tags["steps.train.made_by"] == first["run_id"]

    changed = plait.run([*TINY, "optimizer.lr=0.003"])
    ran = {name for name, state in states(changed).items() if state == "ran"}
    assert ran == {"train", "bench"}
    assert changed["steps"]["train"]["reason"] == "optimizer.lr: 0.001 -> 0.003"

    longer = plait.run([*TINY, "train.steps=12", f"checkpoint.resume={first['run_id']}"])
    assert [step for step, _ in history(mlflow, longer["run_id"], "train/loss")] == [11, 12]
    assert mlflow.get_run(longer["run_id"]).data.params["checkpoint.resume"] == first["run_id"]


def write_steps(project, module, source, steps):
    (project / f"{module}.py").write_text(f"import plait, time, pathlib\n{source}")
    (project / "conf/pipeline").mkdir(parents=True)
    text = OmegaConf.to_yaml({"imports": [module], "steps": steps})
    (project / "conf/pipeline/mine.yaml").write_text(f"# @package _global_\n{text}")


def test_independent_steps_run_at_once(project):
    source = """
@plait.step("test.meet")
class Meet(plait.Step):
    me: str
    other: str
    def run(self, context):
        pathlib.Path(self.me).touch()
        for _ in range(1200):
            if pathlib.Path(self.other).exists():
                return context.report({"met": 1})
            time.sleep(0.1)
"""
    steps = {
        me: {"op": "test.meet", "config": {"me": me, "other": other}} for me, other in ("ab", "ba")
    }
    write_steps(project, "meeting", source, steps)
    assert plait.run("pipeline=mine")["metrics"] == {"a/met": 1, "b/met": 1}


def test_a_crash_fails_the_run_and_skips_only_what_follows(project, mlflow):
    source = """
@plait.step("test.divide")
class Divide(plait.Step):
    by: int
    def run(self, context, after: plait.Artifact = None):
        context.report({"quotient": 1 / self.by})
"""
    steps = {
        "bad": {"op": "test.divide", "config": {"by": 0}},
        "later": {"op": "test.divide", "in": "bad", "config": {"by": 1}},
        "apart": {"op": "test.divide", "config": {"by": 2}},
    }
    write_steps(project, "dividing", source, steps)
    with pytest.raises(StepError, match=r"(?s)steps.bad .*ZeroDivisionError.*dividing.py"):
        plait.run("pipeline=mine")
    result = json.loads(next(project.glob("outputs/*/*/result.json")).read_text())
    assert result["status"] == "failed"
    assert states(result) == {"bad": "failed", "later": "skipped", "apart": "ran"}
    assert only_run(mlflow).info.status == "FAILED"


def test_resolvers_run_once_on_the_driver_and_awkward_params_are_logged(project, mlflow):
    source = """
@plait.step("test.echo")
class Echo(plait.Step):
    values: dict
    def run(self, context):
        (context.output / "seen.txt").write_text(repr(self.values))
        context.report({"pass@1": 1, "pass_1": 2})
"""
    values = {f"leaf{i}": i for i in range(250)}
    values |= {"files": "x" * 7000, "pass@1": 1, "pass_1": 2}
    values |= {"mine": "${doubled:21}", "job": "${hydra:job.name}", "year": "${now:%Y}"}
    write_steps(
        project, "echoing", source, {"echo": {"op": "test.echo", "config": {"values": values}}}
    )
    OmegaConf.register_new_resolver("doubled", lambda n: 2 * n, replace=True)

    result = plait.run("pipeline=mine")
    seen = Path(result["steps"]["echo"]["path"], "seen.txt").read_text()
    assert "'mine': 42, 'job': 'plait', 'year': '20" in seen
    run = only_run(mlflow)
    assert sum(name.startswith("steps.echo.config.values.") for name in run.data.params) == 256
    assert sorted(v for name, v in run.data.metrics.items() if name.startswith("pass")) == [1, 2]
    manifest = Path(mlflow.download_artifacts(result["run_id"], "manifest.yaml")).read_text()
    assert "x" * 7000 in manifest


def test_a_resource_that_no_node_has_is_refused_before_any_step_runs(project):
    with pytest.raises(InputError, match=r"steps.bench .*needs .*3 GPU.*any has is .*0 GPU"):
        plait.run([*TINY, "+steps.bench.resources.gpus=3"])
    assert not list(project.glob(".plait/store/artifacts/*"))
