"""The training loop. It knows no task: a model gives its loss as a sum and a count.

With several workers, all run this same loop on their share of each batch, and rank 0 writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from plait.backends.interface import derive_seed
from plait.backends.learner import Learner, Outcome
from plait.errors import Stopped
from plait.pipelines.checkpoints.saving import CheckpointWriter
from plait.pipelines.checkpoints.series import Series
from plait.pipelines.context import Context
from plait.pipelines.training.alarms import Alarm, Alarms
from plait.pipelines.training.divergence import Diverged
from plait.pipelines.training.meter import Meter
from plait.pipelines.training.micro_batches import Drawn
from plait.pipelines.training.norms import Norms
from plait.pipelines.training.profiling import Profiler
from plait.pipelines.training.settings import Training
from plait.pipelines.training.validation import Validator


@dataclass
class Loop:
    """Updates a learner, and at intervals logs, validates and writes a checkpoint."""

    settings: Training
    context: Context
    learner: Learner
    batches: Iterator[Drawn]
    meter: Meter
    validator: Validator | None
    writer: CheckpointWriter
    series: Series
    profiler: Profiler
    until: int | None = None
    """Where it leaves off, if it is only the beginning of other trainings."""
    after_first_update: Callable[[], None] = lambda: None
    _unread: list[tuple[int, Outcome]] = field(default_factory=list)
    """Updates that the device may still be working on."""
    _figures: dict[str, float] = field(default_factory=dict)
    """Of the last update that the device has been waited for."""
    _so_far: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._alarms = Alarms(self.context, self.settings.checkpoint.minutes)
        self._norms = Norms(self.learner, self.series, self.settings.norms_every)
        self._validated: int | None = None

    def run(self, first: int, *, validation_due: bool = False, resumed: bool = False) -> None:
        """`validation_due` says that the checkpoint was written in place of its update's.

        If it has `resumed` this very training, it logs and validates as if it had never stopped.
        """
        settings, update, last = self.settings, first - 1, self.until or self.settings.updates
        self._measured = update
        if _due(update, settings.eval_every) and validation_due:
            self._validate(update)
        elif _due(update, settings.eval_every) and resumed:
            self._validated = update
        self.meter.restart()
        while update < last and not self._out_of_patience(update):
            if update >= first:
                self._checkpoint_if_due(update)
            update += 1
            with self.profiler.around(update, self._read_outcomes):
                self._update(update, self._lr(update))
            evaluates = _due(update, settings.eval_every)
            may_stop = evaluates and self.writer.best.stale + 1 == settings.patience
            logs = may_stop or _due(update, settings.log_every) or (update == first and not resumed)
            if logs or update in (first, last):
                self._measure(update, logs=logs)
            if update == first:  # It bore the cost of compiling and of first allocations.
                self.after_first_update()
                self.meter.restart()
            if evaluates:
                self._validate(update)
        self._finish(update, is_new=update >= first)

    def _finish(self, update: int, *, is_new: bool) -> None:
        """A branch point comes before all that a longer training would not do at this update."""
        if self.until:  # Patience may have run out earlier.
            self.writer.branch_points = [*self.writer.branch_points, update]
        if is_new and update in self.writer.branch_points:
            self._checkpoint(update)
        if not self.until:
            # The last weights are a candidate for the best, even if no update was left.
            if self._validated != update:
                self._validate(update)
            self.series.end_at(update)
        self.writer.finish(update)

    def _lr(self, update: int) -> float:
        return self.learner.update.lr * self.settings.lr_factor(update)

    def _update(self, update: int, lr: float) -> None:
        drawn = next(self.batches)
        self._so_far = drawn.so_far
        seed = derive_seed(self.context.seed, update)
        self._unread.append((update, self._norms.step(update, drawn.micro_batches, lr, seed)))
        self.meter.add(drawn.micro_batches, drawn.size)

    def _measure(self, update: int, *, logs: bool) -> None:
        self._read_outcomes()
        self._measured, lr = update, self._lr(update)
        figures = {**self._figures, **self.meter.figures(), **self._so_far, "train/lr": lr}
        if logs:
            self.series.add(update, figures)
        else:
            self.series.hold(update, figures)
        loss, rate = figures.get("train/loss", math.nan), figures[self.meter.rate_name]
        detail = f"loss {loss:.4f}  {rate:,.0f} {self.meter.unit}/s"
        self.context.progress(update, self.settings.updates, detail)

    def _validate(self, update: int) -> None:
        if not self.validator:
            return
        self._read_outcomes()
        with self.meter.paused():
            try:
                results, loss, score = self.validator(self.learner.state())
            except Stopped:
                self._stop(update, validation_due=True)
            if not math.isfinite(loss):
                raise Diverged("validation loss", loss, update, in_validation=True)
            self.series.add(update, results)
            self._validated = update
            best = self.writer.best
            if best.score is None or self.validator.is_better(score, best.score):
                self.writer.keep_as_best(self.learner.state(), update, score)
            else:
                best.stale += 1

    def _out_of_patience(self, update: int) -> bool:
        stale, settings = self.writer.best.stale, self.settings
        if stale != settings.patience:
            return False
        self.context.note(
            f"stopping at update {update:,}: {stale} evaluation(s) in a row have brought no better "
            f"{settings.checkpoint.metric}"
        )
        return True

    def _checkpoint_if_due(self, update: int) -> None:
        alarm, wanted = self._alarms.after_update(), self.settings.checkpoint
        if alarm is Alarm.STOP:
            self._stop(update)
        lasting = (*wanted.milestones, *self.writer.branch_points)
        if alarm or update in lasting or _due(update, wanted.every):
            self._checkpoint(update)
        else:
            self.writer.poll()

    def _checkpoint(self, update: int, *, validation_due: bool = False) -> None:
        if not self.context.checkpoints:
            return
        if self._measured != update:  # A training that ends here may go on from it.
            self._measure(update, logs=False)
        with self.meter.paused():
            self.writer.save(update, self.series, validation_due)
        self._alarms.saved()

    def _stop(self, update: int, *, validation_due: bool = False) -> NoReturn:
        self._checkpoint(update, validation_due=validation_due)
        self.writer.wait()
        unless_never = " with checkpoint.resume=auto" * (self.settings.checkpoint.resume == "never")
        raise Stopped(f"saved update {update:,}; to go on, give the same command{unless_never}")

    def _read_outcomes(self) -> None:
        """Wait for the device, and fail on the first bad update."""
        backend = self.learner.backend
        for update, outcome in self._unread:
            with self.learner.group.checking():
                for checks in outcome.checks:
                    backend.verify(self.learner.graph, checks)
            total, count, norm = (float(backend.fetch(array)) for array in outcome[:3])
            for what, value in (("loss", total), ("gradient", norm)):
                if not math.isfinite(value):
                    raise Diverged(what, value, update)
            # A batch with no targets has no loss, and 0 would be a wrong one.
            self._figures = {}
            if count:
                self._figures = {"train/loss": total / count, "train/gradient_norm": norm}
        self._unread.clear()


def _due(update: int, every: int | None) -> bool:
    return update % every == 0 if every else False
