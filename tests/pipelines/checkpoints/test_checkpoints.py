"""Stopping, going on, diverging, and which weights are which."""

import json
import math
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from plait.errors import InputError
from plait.pipelines.checkpoints.checkpoint import find_checkpoint
from plait.pipelines.models.folder import open_model
from plait.pipelines.models.weights import open_weights
from plait.pipelines.training.schedule import Schedule
from tests.launching import TINY, run_inline, series, states

RANDOM = [*TINY, "model.dropout=0.3", "checkpoint.every=1", "train.schedule.steps=10"]


class Stop(BaseException):
    pass


def weights(trial, step="train"):
    return Path(trial.result.steps[step].path, "model.safetensors").read_bytes()


def stop_at(update, monkeypatch, *overrides):
    """Run until `update` is about to be logged, which is before its checkpoint."""
    from plait.pipelines.context import Context

    report = Context.report

    def interrupting(context, values, step=None):
        if step == update:
            raise Stop
        report(context, values, step)

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Context, "report", interrupting)
        run_inline(*overrides)


@pytest.mark.parametrize("rows", [False, True], ids=["stream", "rows"])
def test_a_stopped_run_goes_on_to_the_same_bits(folder, monkeypatch, rows):
    overrides = list(RANDOM)
    if rows:  # Ten rows in batches of two: the stops are mid-epoch, at an epoch's end, and later.
        lines = [json.dumps({"text": "abcab"[: 2 + i % 4] + "cba"[i % 3]}) for i in range(10)]
        (folder / "rows.jsonl").write_text("\n".join(lines))
        (folder / "held.jsonl").write_text(json.dumps({"text": "cabbc"}))
        overrides += ["data.path=rows.jsonl", "data.validation=held.jsonl", "data.text=text"]
        overrides += ["train.batch_size=2", "train.steps=14"]
    whole = run_inline(*overrides)
    monkeypatch.setenv("PLAIT_HOME", str(folder / "other"))
    for update in (4, 6, 9):
        stop_at(update, monkeypatch, *overrides)
    resumed = run_inline(*overrides)
    assert "going on from update 8" in resumed.records["train"].notes
    assert weights(resumed) == weights(whole)
    for metric in ("train/loss", "train/lr", "validation/loss"):
        assert series(resumed, metric) == series(whole, metric)
    assert resumed.records["train"].digest == whole.records["train"].digest
    assert not list(folder.glob("other/store/checkpoints/*"))


def test_a_run_that_finds_more_cpus_on_its_return_keeps_its_threads(folder, monkeypatch):
    import torch

    before, wide = torch.get_num_threads(), [*RANDOM, "model.width=128", "train.batch_size=32"]
    try:
        torch.set_num_threads(1)
        alone = weights(run_inline(*wide))
        monkeypatch.setenv("PLAIT_HOME", str(folder / "other"))
        stop_at(4, monkeypatch, *wide)
        torch.set_num_threads(2)
        assert weights(run_inline(*wide)) == alone
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(folder, monkeypatch):
    stop_at(8, monkeypatch, *RANDOM)
    (newest,) = folder.glob(".plait/store/checkpoints/*/update-000000007/optimizer.safetensors")
    newest.write_bytes(newest.read_bytes()[:-9])
    resumed = run_inline(*RANDOM)
    assert "going on from update 6" in resumed.records["train"].notes
    assert weights(resumed) == weights(run_inline(*RANDOM, "cache=false"))


def test_resume_never_starts_again(folder, monkeypatch):
    stop_at(8, monkeypatch, *RANDOM)
    notes = run_inline(*RANDOM, "checkpoint.resume=never").records["train"].notes
    assert not any("going on" in note for note in notes)


def test_evaluation_neither_drops_out_nor_changes_training(folder):
    watched, unwatched = run_inline(*RANDOM), run_inline(*RANDOM, "train.eval_every=null")
    assert weights(watched) == weights(unwatched)
    loss = watched.result.metrics["validation/loss"]
    assert series(watched, "validation/loss")[10] == pytest.approx(loss, rel=1e-6)


def test_save_load_and_more_steps_equal_one_run(folder):
    save = "+steps.save={op:train.checkpoint.save,in:train,config:{dir:kept}}"
    run_inline(*RANDOM, "train.steps=5", save)
    assert states(run_inline(*RANDOM, "train.steps=5", save))["save"] == "cached"
    shutil.rmtree(folder / "kept")
    assert states(run_inline(*RANDOM, "train.steps=5", save))["save"] == "ran"

    load = ["+steps.load={op:train.checkpoint.load,in:model,config:{path:kept}}"]
    whole = weights(run_inline(*RANDOM))
    assert weights(run_inline(*RANDOM, *load, "steps.train.in.model=load")) == whole
    assert weights(run_inline(*RANDOM, "checkpoint.resume=kept")) == whole


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.heads=4", r"another model\n.*model.heads was 2"),
        ("train.steps=3", r"at update 10, past train.steps=3"),
        ("data.path=other.txt", r"another tokenizer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(folder, override, message):
    path = run_inline(*TINY).result.steps["train"].path
    # As many characters, but not the same ones.
    (folder / "other.txt").write_text((folder / "text.txt").read_text().upper())
    with pytest.raises(InputError, match=message):
        run_inline(*TINY, f"checkpoint.resume={path}", override)


def test_a_checkpoint_with_muon_on_every_matrix_goes_on_with_that_setting(folder):
    every_matrix = [*RANDOM, "optimizer=muon", "optimizer.hidden_only=false"]
    path = run_inline(*every_matrix, "train.steps=5").result.steps["train"].path
    with pytest.raises(InputError, match=r"optimizer\.hidden_only=false"):
        run_inline(*RANDOM, "optimizer=muon", f"checkpoint.resume={path}")
    resumed = run_inline(*every_matrix, f"checkpoint.resume={path}")
    assert weights(resumed) == weights(run_inline(*every_matrix))


def test_last_is_last_and_best_is_best(folder):
    (folder / "held_out.txt").write_text((folder / "text.txt").read_text()[:200][::-1])
    overfit = [*TINY, "data.validation=held_out.txt", "optimizer.lr=0.05", "train.steps=30"]
    overfit += ["train.eval_every=2", "checkpoint.every=2", "checkpoint.keep=1"]
    last, best = run_inline(*overfit), run_inline(*overfit, "bench.checkpoint=best")
    losses = series(last, "validation/loss")
    best_update = min(losses, key=losses.get)
    assert best_update < 30
    assert find_checkpoint(last.result.steps["train"].path).position.update == 30
    for trial, update in ((last, 30), (best, best_update)):
        assert trial.records["bench"].facts["update"] == str(update)
        assert trial.result.metrics["validation/loss"] == pytest.approx(losses[update], rel=1e-5)


def test_a_loss_that_is_not_finite_names_its_update_and_keeps_the_last_good_checkpoint(folder):
    diverging = ["optimizer=sgd", "optimizer.lr=1e12", "train.clip=null", "train.eval_every=null"]
    trial = run_inline(*RANDOM, *diverging, "train.log_every=100", may_fail=True)
    (error,) = trial.errors
    assert error.exit_status == 1
    update = int(error.message.partition(":")[0].split()[-1])
    kept = find_checkpoint(trial.result.steps["train"].checkpoints)
    assert kept.position.update == update - 1
    assert str(kept.path) in error.hint
    assert states(trial)["bench"] == "skipped"


def test_tied_weights_are_stored_once_and_a_missing_one_is_named(folder):
    model = open_model(Path(run_inline(*TINY).result.steps["train"].path))
    arrays = load_file(model.path / "model.safetensors")
    assert "head.weight" not in arrays
    del arrays["norm.weight"]
    save_file(arrays, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks norm\.weight"):
        open_weights(folder, model.type.graph().variables)


@pytest.mark.parametrize(
    ("kind", "middle", "end"),
    [("constant", 1, 1), ("linear", 0.8, 0.2), ("cosine", 0.6 + 0.4 * math.sqrt(0.5), 0.2)],
)
def test_schedules(kind, middle, end):
    schedule = Schedule(kind=kind, warmup=3, final=0.2)
    factors = [schedule.factor(done, 11) for done in (0, 2, 3, 5, 11, 99)]
    assert factors == pytest.approx([0.25, 0.75, 1, middle, end, end])
