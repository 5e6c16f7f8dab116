"""Listing and deleting runs, whose they are, and what Python gets of them."""

import json
import re
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.api.overrides import from_mapping
from plait.cli import main
from plait.cli.display import print_summary
from tests.launching import TINY, run_inline

HERE = dict(override.split("=") for override in (*TINY[:2], "cluster=none")) | {
    "model": {"layers": 1, "heads": 2, "width": 16, "context": 8},
    "train": {"steps": 4, "batch_size": 4, "log_every": 1},
}


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        ended, said = main(arguments), "".join(capsys.readouterr())
        assert ended == status, said
        return said

    return call


def room(*folders):
    files = (
        path.stat() for folder in folders for path in Path(folder).rglob("*") if path.is_file()
    )
    return sum({found.st_ino: found.st_size for found in files}.values())


def test_the_list_has_a_score_for_runs_of_different_tasks(project, mlflow, command):
    experiment = mlflow.create_experiment("tasks")
    scored = [("validation", ["spearman"]), ("trained_on", ["f1", "loss", "accuracy"])]
    for started, (split, names) in enumerate(scored, 1):
        run = mlflow.create_run(experiment, started, {"version.plait": "1"}).info.run_id
        mlflow.log_param(run, "seed", 0)
        for name in ("count", *names):
            mlflow.log_metric(run, f"{split}/{name}", started / 8)
        mlflow.set_terminated(run)
    heading, newer, older = command("runs").splitlines()
    assert "validation/spearman" in heading and "0.125" in older and newer.count("0.25") == 2


def test_runs_are_listed_sorted_and_deleted_by_their_owners(project, mlflow, command, monkeypatch):
    def listed(*options):
        return [run["name"].split()[0] for run in json.loads(command("runs", "--json", *options))]

    runs = {}
    for user, name, lr in (("ada", "quick", 3e-2), ("ada", "slow", 1e-4), ("bob", "again", 3e-2)):
        monkeypatch.setenv("PLAIT_USER", user)
        runs[name] = plait.run(HERE | {"name": name, "optimizer.lr": lr})
    logged = mlflow.get_metric_history(runs["again"]["run_id"], "train/loss")
    assert runs["again"].series("train/loss") == {point.step: point.value for point in logged}
    assert listed() == ["again", "slow", "quick"]
    assert listed("--user=ada", "--sort=loss") == ["quick", "slow"]
    assert listed(f"--where=loss>{runs['quick']['metrics']['validation/loss'] + 1e-6}") == ["slow"]
    assert re.search(rf"{runs['slow']['run_id'][:8]} .* ada +finished +slow", command("runs"))
    assert "did you mean 'validation/loss'" in command("runs", "--sort=los", status=2)

    entries = json.loads(command("cache", "list", "--json"))
    (shared,) = (each for each in entries if each["key"] == runs["quick"]["steps"]["train"]["key"])
    assert set(shared["runs"]) == {runs["quick"]["run_id"], runs["again"]["run_id"]}
    assert command("cache", "prune", "--all").startswith("0 item(s)")
    assert "is ada's" in command("runs", "delete", "slow", status=2)

    text = command("generate", "last", "--max-tokens=5")
    for name in ("slow", "quick"):
        before = room(".plait/store/artifacts", ".plait/mlruns")
        said = command("runs", "delete", name, "--any-user")
        freed = (before - room(".plait/store/artifacts", ".plait/mlruns")) / 1024
        assert float(re.search(r"freeing (\S+) KiB", said)[1]) == pytest.approx(freed, abs=0.051)
    assert not Path(runs["slow"]["steps"]["train"]["path"]).exists()
    assert listed() == ["again"] and command("generate", "last", "--max-tokens=5") == text

    manifest = mlflow.download_artifacts(runs["again"]["run_id"], "manifest.yaml", str(project))
    steps = json.loads(command("plan", "--from", manifest, "--json"))["steps"]
    assert all(step["cached"] for step in steps.values())
    said = command("run", "--from", manifest, "tracking.register_as=kept")
    assert "[train] cached" in said and re.search(r"view it  plait ui \w{8}", said)
    assert "is registered as kept/1" in command("runs", "delete", "last", status=2)


def test_a_summary_stays_short_with_many_classes(folder, capsys):
    trial = run_inline(*TINY, "train.steps=2")
    trial.result.metrics |= {f"validation/f1_class/a/{n}": 0.5 for n in range(2000)}
    print_summary(trial)
    printed = capsys.readouterr().out
    assert printed.count("\n") < 30 and "validation/f1_class/...: 2,000 values" in printed


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a1 ,'\\é=[.")
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.recursive(LEAVES | st.sampled_from(["null", "true", "inf", "1e3"]), st.lists, max_leaves=4)
)
def test_a_mappings_value_reaches_hydra_as_it_is(value):
    (override,) = from_mapping({"key": value}, sweep=False)
    parsed = OverridesParser.create().parse_override(override).value()
    assert repr(parsed) == repr(value)


def test_all_that_is_exported_is_seen_by_tab_completion():
    assert {"Dataset", "Model", "Step", "session", "ops"} <= set(dir(plait))
    assert all(getattr(plait, name) for name in dir(plait))


@pytest.mark.long
def test_launches_in_a_session_share_one_ray(project, capsys):
    import ray

    on_ray = {key: value for key, value in HERE.items() if key != "cluster"}
    with plait.session(cpus=1):
        (node,) = ray.nodes()
        plait.run(on_ray, progress=True)
        assert "[train] ran" in capsys.readouterr().out
        sweep = plait.run(on_ray | {"seed": [1, 2]}, multirun=True)
        assert [each["NodeID"] for each in ray.nodes()] == [node["NodeID"]]
    first, second = (trial.series("train/loss") for trial in sweep["trials"])
    assert not ray.is_initialized() and first.keys() == second.keys() and first != second
