"""The checkpoints that stay when training ends, and `RUN@...`, which names them."""

import shutil
from pathlib import Path

import pytest

import plait
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.store.checkpoint_names import checkpoints_in
from plait.pipelines.store.run_index import model_folder
from plait.pipelines.training.loop import Loop
from plait.services.runs import RunFinder
from tests.launching import TINY, run_inline, states

RANDOM = [*TINY, "model.dropout=0.3", "train.schedule.steps=10", "checkpoint.every=2"]
HERE = [*RANDOM, "cluster=none", "tracking.log_model=false"]


def kept(trial):
    return list(checkpoints_in(Path(trial.result.steps["train"].path, "checkpoints")))


def weights(reference):
    return Path(model_folder(RunFinder().model(reference)), "model.safetensors").read_bytes()


def last_weights(trial, step="train"):
    return Path(trial.result.steps[step].path, "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("settings", "earlier"),
    [
        ([], [8]),
        (["checkpoint.keep=1"], []),
        (["checkpoint.keep=4"], [8, 6, 4]),
        (["checkpoint.keep=10"], [8, 6, 4, 2]),
        (["checkpoint.keep=1", "checkpoint.milestones=[1,5,10]"], [5, 1]),
    ],
)
def test_as_many_stay_as_are_asked_for(folder, settings, earlier):
    assert kept(run_inline(*RANDOM, *settings)) == earlier
    assert not list(folder.glob(".plait/store/checkpoints/*"))


def test_they_are_no_part_of_the_model(folder):
    trial = run_inline(*RANDOM, "checkpoint.keep=4")
    shutil.rmtree(Path(trial.result.steps["train"].path, "checkpoints"))
    scored_again = states(run_inline(*RANDOM, "bench.batch_size=1"))
    assert (scored_again["train"], scored_again["bench"]) == ("cached", "ran")
    alone = run_inline(*RANDOM, "checkpoint.keep=1", "cache=false")
    assert alone.records["train"].digest == trial.records["train"].digest


def test_only_a_milestone_that_is_lacking_trains_again(folder):
    run_inline(*RANDOM)
    assert states(run_inline(*RANDOM, "checkpoint.milestones=[8,10,99]"))["train"] == "cached"
    again = run_inline(*RANDOM, "checkpoint.milestones=[3,99]")
    assert again.result.steps["train"].reason == "no checkpoint of update 3 was kept"
    assert (kept(again), states(again)["bench"]) == ([8, 3], "cached")
    assert "no checkpoint of update 99" in again.records["train"].notes[-1]

    resume = f"checkpoint.resume={again.result.steps['train'].path}/checkpoints/update-000000003"
    for state in ("ran", "cached"):  # It can never have one from before its start.
        assert states(run_inline(*RANDOM, resume, "checkpoint.milestones=[2]"))["train"] == state


def test_a_checkpoint_is_evaluated_exported_and_branched_from(project, capsys):
    plait.run([*HERE, "name=trunk", "checkpoint.milestones=[3]"])
    short = run_inline(*RANDOM, "train.steps=3")
    assert weights("trunk@3") == last_weights(short) != weights("trunk@last")
    assert weights("trunk@last") == weights("trunk@10") == weights("trunk")

    scoring = ["experiment=evaluate_lm", "data.path=text.txt", "cluster=none"]
    by_run, by_folder = (
        plait.run([*scoring, f"model.source={source}"])["metrics"]["trained_on/loss"]
        for source in ("trunk@3", short.result.steps["train"].path)
    )
    assert by_run == by_folder
    assert plait.plan(model="trunk@3")["model"] == plait.plan(model="trunk")["model"]
    assert main(["generate", "trunk@3", "--max-tokens", "3"]) == 0
    for out, source in (("a", "trunk@3"), ("b", short.result.steps["train"].path)):
        assert main(["export", source, "--out", out]) == 0
    assert len({(project / out / "model.safetensors").read_bytes() for out in "ab"}) == 1

    assert main(["run", "--from", "trunk@3", "name=branch"]) == 0
    assert "going on from update 3" in capsys.readouterr().out
    assert weights("branch") == weights("trunk")

    assert main(["compare", "trunk@3", "trunk"]) == 2
    assert "has no scores" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"no checkpoint of update 4\n  it has 3, 8, 10;"):
        weights("trunk@4")
    with pytest.raises(InputError, match=r"no run trunk@bset(?s:.*)@best"):
        weights("trunk@bset")


def test_the_best_has_its_weights_and_goes_on_only_if_its_update_was_kept(project):
    idle = [*HERE, "optimizer.lr=1e-30"]  # Of equal scores, the first is the best.
    lost = plait.run(idle)["run_id"]
    with pytest.raises(InputError, match=f"update 5, .*\n.*model.source={lost}@best"):
        plait.plan([*idle, f"checkpoint.resume={lost}@best"])
    load = f"+steps.load={{op:train.checkpoint.load,config:{{path:{lost}@best,optimizer:false}}}}"
    assert run_inline(*RANDOM, load).records["load"].type.updates == 5

    held = plait.run([*idle, "checkpoint.milestones=[5]"])["run_id"]
    resumed = run_inline(*RANDOM, f"checkpoint.resume={held}@best")
    assert "going on from update 5" in resumed.records["train"].notes


def test_an_unfinished_run_has_them_too(project, monkeypatch):
    update = Loop._update

    def dying(loop, number, lr):
        if number == 8:
            loop.writer.wait()
            raise KeyboardInterrupt
        update(loop, number, lr)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_update", dying)
        plait.run(HERE)
    for reference, steps in (("last@4", 4), ("last@last", 6), ("last@best", 5)):
        assert weights(reference) == last_weights(run_inline(*RANDOM, f"train.steps={steps}"))
