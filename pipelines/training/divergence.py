"""Finds where a training first gave a number that is not finite.

The loop reads an update's outcome late, and by then the weights are spoilt. Keeping a copy would
cost every run that never diverges. So the updates since the last checkpoint are made again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from plait.backends.background import patiently
from plait.backends.interface import derive_seed
from plait.backends.learner import Learner, MicroBatches, Outcome
from plait.backends.probing import ActivationSummariser, Summary
from plait.errors import Stopped
from plait.ops.lazy import Weights
from plait.ops.probes import Probe
from plait.ops.update import Update
from plait.pipelines.checkpoints.checkpoint import Checkpoint
from plait.pipelines.checkpoints.resuming import optimizer_state
from plait.pipelines.checkpoints.saving import CheckpointWriter
from plait.pipelines.context import Context
from plait.pipelines.models.weights import open_weights
from plait.pipelines.training.micro_batches import MicroBatcher
from plait.pipelines.training.norms import Watcher, summariser_of
from plait.pipelines.training.settings import Training
from plait.pipelines.training.validation import Validator

# A GPU does not repeat its bits, so there a training may diverge a little later the second time.
_UPDATES_BEYOND = 20


class Diverged(Exception):
    """What the loop knows. `Diagnosis` makes an error of it."""

    def __init__(
        self, what: str, value: float, update: int, *, in_validation: bool = False
    ) -> None:
        super().__init__(f"the {what} is {value} at update {update}")
        self.update, self.in_validation = update, in_validation


@dataclass
class Diagnosis:
    """Uses the training's own learner, since a second might not fit beside it."""

    settings: Training
    context: Context
    learner: Learner
    update: Update
    """For whole weights, as checkpoints hold them."""
    batches: MicroBatcher
    validator: Validator | None
    writer: CheckpointWriter
    initial: Weights
    """The weights and the optimizer's state that training began with."""

    def __post_init__(self) -> None:
        self._watcher = Watcher(self.learner, layers_only=False)
        self._way_out: str | None = None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Collective. Nothing else may be drawing `batches` once the block has ended."""
        try:
            yield
        except Diverged as diverged:
            self.writer.wait()
            try:
                cause = self._validating() if diverged.in_validation else self._training(diverged)
            except (
                Exception
            ) as error:  # It may run out of memory, and must not hide the divergence.
                cause = f"the search for its cause ended early ({type(error).__name__}: {error})"
            raise self.writer.diverged(f"{diverged}: {cause}", self._way_out) from None

    def _validating(self) -> str:
        """The weights are still those that were scored."""
        assert self.validator
        learner, weights = self.learner, self._weights()
        summarise = ActivationSummariser(learner.backend, self.validator.graph, layers_only=False)
        for batch, seed in self.validator.batches():
            self._heed_signals()
            if cause := _in_forward_pass(summarise(learner.state(), [(batch, seed)]), weights):
                return cause
        return "no node's output is, so the sum over the examples may have overflowed"

    def _training(self, diverged: Diverged) -> str:
        suspect = diverged.update
        last = min(suspect + _UPDATES_BEYOND, self.settings.updates)
        first = self._restore() + 1
        self.context.note(f"{diverged}; going back to update {first:,} to find where it began")
        while early := self._first_failure(range(first, suspect)):
            suspect = early
            self._restore()
        for update in range(suspect, last + 1):
            if cause := self._watch(update):
                on_time = update == diverged.update
                return cause if on_time else f"it came again at update {update}, where {cause}"
        return f"it did not come again when updates {first} to {last} were repeated"

    def _restore(self) -> int:
        """Go back to the last checkpoint or else to the start, and give its update."""
        variables = self.learner.graph.variables
        moved = {name: v for name, v in variables.items() if name not in self.writer.frozen}
        if not self.writer.latest:
            self.learner.assign(
                {n: self.initial[n] for n in (*moved, *self.update.graph.variables)}
            )
            return 0
        checkpoint = patiently(self.context.team, lambda _: self._last_checkpoint())
        weights = open_weights(checkpoint.path)
        self.learner.assign(
            {n: weights[n] for n in moved} | optimizer_state(checkpoint, self.update)
        )
        return checkpoint.position.update

    def _last_checkpoint(self) -> Checkpoint:
        assert self.writer.latest
        if self.context.mirror and self.context.team.size > 1:  # Other nodes wrote parts of it.
            self.context.mirror.pull()
        return Checkpoint.open(self.writer.latest)

    def _first_failure(self, updates: range) -> int | None:
        for update in updates:
            if not self._is_finite(self.learner.step(*self._arguments(update))):
                return update
        return None

    def _watch(self, update: int) -> str | None:
        """Make that update and, if it fails, say where."""
        micro_batches, lr, seed = self._arguments(update)
        weights, activations = self._weights(), self._watcher.activations(micro_batches, seed)
        outcome, gradients = self._watcher.step(micro_batches, lr, seed)
        if self._is_finite(outcome):
            return None
        if update == 1:
            self._way_out = "no update had moved the weights, so look at the model and the data"
        cause = _in_forward_pass(activations, weights) or _in_backward_pass(gradients)
        if name := self._bad_input(micro_batches):
            self._way_out = f"see that batch with: plait peek --update {update}"
            return f"the input {name} is not finite, and {cause}"
        return cause

    def _arguments(self, update: int) -> tuple[MicroBatches, float, int]:
        """Those that the loop gave to `Learner.step`."""
        self._heed_signals()
        lr = self.update.lr * self.settings.lr_factor(update)
        return self.batches(update).micro_batches, lr, derive_seed(self.context.seed, update)

    def _heed_signals(self) -> None:
        if any(self.context.team.gather(b"stop" * self.context.stopping())):
            raise Stopped("it was asked to stop")

    def _is_finite(self, outcome: Outcome) -> bool:
        return all(np.isfinite(self.learner.backend.fetch(figure)) for figure in outcome[:3])

    def _weights(self) -> dict[str, Summary]:
        return summariser_of(self.learner, self.learner.graph.variables)(self.learner.state())

    def _bad_input(self, micro_batches: MicroBatches) -> str:
        inputs = self.learner.graph.inputs
        bad = (n for batch in micro_batches for n in inputs if not np.isfinite(batch[n]).all())
        return max(self.learner.group.gather(next(bad, "").encode())).decode()


def _in_forward_pass(activations: Mapping[Probe, Summary], weights: Mapping[str, Summary]) -> str:
    """Empty if all is finite."""
    weight = next((name for name, summary in weights.items() if not summary.is_finite), None)
    if not (probe := _first_fault(activations)):
        return f"every node's output is finite, but the weight {weight} is not" if weight else ""
    cause = f"the first node whose output is not finite is {probe.origin}"
    return f"{cause}; the weight {weight} already was not" if weight else cause


def _first_fault(activations: Mapping[Probe, Summary]) -> Probe | None:
    """The -inf of a mask is no fault, and nor is that which later nodes take over from it."""
    masks: set[int] = set()
    for probe, summary in activations.items():
        if summary.is_masked and (probe.may_mask or masks & {probe.number, *probe.reads}):
            masks.add(probe.number)
        elif not summary.is_finite:
            return probe
    return None


def _in_backward_pass(gradients: Mapping[str, Summary]) -> str:
    for name in reversed([*gradients]):
        if not gradients[name].is_finite:
            return (
                "every node's output is finite; going back from the loss, the first gradient that "
                f"is not is that of {name}"
            )
    sizes = {name: max(-each.least, each.greatest) for name, each in gradients.items()}
    if not (name := max(sizes, key=sizes.__getitem__, default="")):
        return "every node's output is finite, but the sum of the losses overflows"
    return (
        "every node's output and every gradient is finite, but a sum of them overflows; "
        f"the largest gradient is that of {name}, with {sizes[name]:.2g}"
    )
