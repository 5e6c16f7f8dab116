"""Training goes on while a checkpoint is written."""

import errno
import threading
from pathlib import Path

import pytest

from plait.errors import StepError
from plait.pipelines.checkpoints import parts
from plait.pipelines.training.loop import Loop
from tests.launching import TINY, run_inline
from tests.weights import arrays_in

pytestmark = pytest.mark.usefixtures("folder")

ONE_AT_4 = [*TINY, "checkpoint.every=0", "checkpoint.milestones=[4]", "train.schedule.steps=10"]


def test_a_checkpoint_that_is_written_late_has_the_state_of_its_own_update(monkeypatch):
    write, update, at_9 = parts.write_blocks, Loop._update, threading.Event()

    def slow_write(*arguments):
        assert at_9.wait(60)
        return write(*arguments)

    def counted(loop, number, lr):
        update(loop, number, lr)
        if number == 9:
            at_9.set()

    with monkeypatch.context() as patch:
        patch.setattr(parts, "write_blocks", slow_write)
        patch.setattr(Loop, "_update", counted)
        late = Path(run_inline(*ONE_AT_4).result.steps["train"].path)
    expected = Path(run_inline(*ONE_AT_4, "train.steps=4").result.steps["train"].path)
    for stem in ("model", "optimizer"):
        found = arrays_in(late / "checkpoints/update-000000004", stem)
        assert all((found[n] == array).all() for n, array in arrays_in(expected, stem).items())


def test_a_write_that_fails_fails_the_training(folder, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(parts, "write_blocks", full)
    with pytest.raises(StepError, match="No space left on device"):
        run_inline(*ONE_AT_4)
    assert not list(folder.glob(".plait/store/checkpoints/*/*"))


def test_a_new_best_costs_no_write_and_no_copy_of_the_optimizers_state(monkeypatch):
    copied, written = [], []
    copy, write = parts.Part.__init__, parts.write_blocks

    def copying(part, backend, arrays, team, stem, **options):
        copied.append(stem)
        copy(part, backend, arrays, team, stem, **options)

    monkeypatch.setattr(parts.Part, "__init__", copying)
    monkeypatch.setattr(parts, "write_blocks", lambda *a: written.append(a[1]) or write(*a))
    run_inline(*TINY, "train.eval_every=2", "checkpoint.every=0")
    assert copied == ["model"] * 5 + ["optimizer"] and written == ["model", "optimizer"]
