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
from plait.errors import StepError, Stopped
from plait.pipelines.checkpoints.saving import CheckpointWriter
from plait.pipelines.checkpoints.series import Series
from plait.pipelines.context import Context
from plait.pipelines.training.alarms import Alarm, Alarms
from plait.pipelines.training.meter import Meter
from plait.pipelines.training.micro_batches import Drawn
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
    after_first_update: Callable[[], None] = lambda: None
    _unread: list[tuple[int, Outcome]] = field(default_factory=list)
    """Updates that the device may still be working on."""
    _so_far: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._alarms = Alarms(self.context, self.settings.checkpoint.minutes)

    def run(self, first: int, *, validation_due: bool = False) -> None:
        """`validation_due` says that the checkpoint was written in place of its update's."""
        settings, update, last = self.settings, first - 1, self.settings.updates
        # The last weights are a candidate for the best, even if no update is left.
        if validation_due or update == last:
            self._validate(update)
        self.meter.restart()
        while update < last and not self._out_of_patience(update):
            if update >= first:
                self._checkpoint_if_due(update)
            update += 1
            lr = self.learner.update.lr * settings.schedule.factor(update - 1, last)
            self._update(update, lr)
            evaluates = update == last or _due(update, settings.eval_every)
            may_stop = evaluates and self.writer.best.stale + 1 == settings.patience
            if update in (first, last) or may_stop or _due(update, settings.log_every):
                self._log(update, lr)
            if update == first:  # It bore the cost of compiling and of first allocations.
                self.after_first_update()
                self.meter.restart()
            if evaluates:
                self._validate(update)
        self.writer.finish(update)

    def _update(self, update: int, lr: float) -> None:
        drawn = next(self.batches)
        self._so_far = drawn.so_far
        outcome = self.learner.step(drawn.micro_batches, lr, derive_seed(self.context.seed, update))
        self._unread.append((update, outcome))
        self.meter.add(drawn.micro_batches, drawn.size)

    def _log(self, update: int, lr: float) -> None:
        figures = {**self._read_outcomes(), **self.meter.figures(), **self._so_far, "train/lr": lr}
        self.series.add(update, figures)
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
                raise self._diverged(f"the validation loss is {loss} at update {update}")
            self.series.add(update, results)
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
        if alarm or update in wanted.milestones or _due(update, wanted.every):
            self._checkpoint(update)
        else:
            self.writer.poll()

    def _checkpoint(self, update: int, *, validation_due: bool = False) -> None:
        if not self.context.checkpoints:
            return
        self._read_outcomes()
        with self.meter.paused():
            self.writer.save(update, self.series, validation_due)
        self._alarms.saved()

    def _stop(self, update: int, *, validation_due: bool = False) -> NoReturn:
        self._checkpoint(update, validation_due=validation_due)
        self.writer.wait()
        unless_never = " with checkpoint.resume=auto" * (self.settings.checkpoint.resume == "never")
        raise Stopped(f"saved update {update:,}; to go on, give the same command{unless_never}")

    def _read_outcomes(self) -> dict[str, float]:
        """Wait for the device, fail on the first bad update, and give the last one's figures."""
        backend, figures = self.learner.backend, {}
        for update, outcome in self._unread:
            with self.learner.group.checking():
                for checks in outcome.checks:
                    backend.verify(self.learner.graph, checks)
            total, count, norm = (float(backend.fetch(array)) for array in outcome[:3])
            for what, value in (("loss", total), ("gradient", norm)):
                if not math.isfinite(value):
                    raise self._diverged(f"the {what} is {value} at update {update}")
            # A batch with no targets has no loss, and 0 would be a wrong one.
            figures = {"train/loss": total / count, "train/gradient_norm": norm} if count else {}
        self._unread.clear()
        return figures

    def _diverged(self, message: str) -> StepError:
        self.writer.wait()
        return self.writer.diverged(message)


def _due(update: int, every: int | None) -> bool:
    return update % every == 0 if every else False
