"""Sweeps and searches on real Ray and MLflow."""

import statistics
from pathlib import Path

import pytest

import plait
from plait.cli import main
from plait.errors import InputError
from tests.launching import TINY, states

pytestmark = pytest.mark.usefixtures("ray_cluster", "project")


def children(mlflow, parent):
    experiment = mlflow.get_run(parent).info.experiment_id
    return mlflow.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent}'")


def test_a_grid_shares_steps_survives_a_failure_and_ranks_over_seeds(mlflow, capsys):
    grid = [*TINY, "optimizer.lr=1e-3,1e-2,1e30", "seed=1,2"]
    sweep = plait.run(grid, multirun=True)
    trials = sweep["trials"]
    assert [t["status"] for t in trials] == ["finished"] * 4 + ["failed"] * 2
    ran = [name for t in trials for name, state in states(t).items() if state == "ran"]
    counts = {name: ran.count(name) for name in ran}
    assert counts == {"data": 1, "tokenizer": 1, "tokens": 1, "model": 2, "train": 4, "bench": 4}

    best, _, last = sweep["ranking"]
    losses = [t["metrics"]["validation/loss"] for t in trials[2:4]]
    assert best["settings"] == "optimizer.lr=0.01"
    assert best["mean"] == pytest.approx(statistics.mean(losses))
    assert best["deviation"] == pytest.approx(abs(losses[0] - losses[1]) / 2**0.5)
    assert last["mean"] is None
    assert mlflow.get_run(sweep["run_id"]).info.status == "FAILED"
    statuses = sorted(run.info.status for run in children(mlflow, sweep["run_id"]))
    assert statuses == ["FAILED"] * 2 + ["FINISHED"] * 4

    assert main(["run", "-m", *grid]) == 1
    printed = capsys.readouterr()
    assert printed.out.count("trial] cached") == 4
    assert "+/-" in printed.out
    assert printed.err.count("error: [optimizer.lr=1e+30 seed=") == 2


def test_one_wrong_trial_stops_a_sweep_before_it_starts(project):
    with pytest.raises(InputError, match=r"3 heads \(with model.heads=3\)"):
        plait.run([*(o for o in TINY if "heads" not in o), "model.heads=2,3"], multirun=True)
    assert not (project / ".plait/store").exists()


@pytest.mark.long
def test_a_search_stops_poor_trials_and_repeats_itself_from_the_cache(mlflow):
    search = [
        *TINY,
        "train.steps=40",
        "train.eval_every=10",
        "train.log_every=50",
        "+search={trials:8,random_trials:2,space:{optimizer:{lr:{low:1e-6,high:2e-2,log:true}}}}",
    ]
    first = plait.run(search)
    assert first["status"] == "finished"
    statuses = [trial["status"] for trial in first["trials"]]
    assert len(statuses) == 8
    assert set(statuses) == {"finished", "stopped"}
    rates = [float(trial["overrides"][0].partition("=")[2]) for trial in first["trials"]]
    assert all(1e-6 <= rate <= 2e-2 for rate in rates)
    assert first["ranking"][0]["settings"] == f"optimizer.lr={max(rates)}"
    assert len(children(mlflow, first["run_id"])) == 8

    again = plait.run(search)
    assert [t["overrides"] for t in again["trials"]] == [t["overrides"] for t in first["trials"]]
    assert [trial["status"] for trial in again["trials"]] == statuses
    for trial in again["trials"]:
        assert trial["status"] == "stopped" or set(states(trial).values()) == {"cached"}


@pytest.mark.long
def test_sharded_workers_branch_to_the_bits_of_a_run_alone(project):
    run = [o for o in TINY if not o.startswith("train.steps")]
    run += ["train.schedule.kind=constant", "train.workers=2", "train.strategy=fsdp"]
    run += ["model.dropout=0.1", "steps.bench=null", "tracking.log_model=false"]
    sweep = plait.run([*run, "train.steps=4,7"], multirun=True)
    assert sweep["updates"] == {"asked": 11, "computed": 7}
    alone = plait.run([*run, "train.steps=7", "store=alone"])
    found, expected = (Path(each["steps"]["train"]["path"]) for each in (sweep["trials"][1], alone))
    assert (found / "checkpoint.json").read_text() == (expected / "checkpoint.json").read_text()
