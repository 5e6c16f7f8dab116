"""A model's weights and optimizer state on a device, and the update that moves them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from plait.backends.interface import Backend, coarse_length, derive_seed
from plait.backends.interpreter import Array
from plait.backends.process_group import ALONE, ProcessGroup
from plait.ops.graph import Arrays
from plait.ops.lazy import Weight
from plait.ops.update import LOSS_COUNT, LOSS_SUM, Update

MicroBatches: TypeAlias = Sequence[Mapping[str, NDArray[Any]]]
Totals: TypeAlias = dict[str, Array]
"""Named as `Update` says. Every entry is a plain sum, so those of several workers can be added."""
Checks: TypeAlias = list[tuple[Array, ...]]
"""One entry for each micro-batch, to be given to `Backend.verify`."""


class Outcome(NamedTuple):
    """One update's figures. They stay on the device until `Backend.fetch` reads them."""

    loss_sum: Array
    count: Array
    gradient_norm: Array
    checks: Checks


class Learner(ABC):
    """An update is `accumulate` and then `apply`. Neither waits for the device."""

    group: ProcessGroup = ALONE
    """The processes among which a batch's rows are to be divided before they are given to it."""

    def __init__(
        self,
        backend: Backend,
        update: Update,
        arrays: Mapping[str, Weight],
        *,
        compiled: bool = False,
        recompute: bool = False,
    ) -> None:
        """`arrays` has every variable of the model and of the update.

        With `recompute`, a layer keeps only its inputs for the backward pass.
        """
        self.backend, self.update, self.graph = backend, update, update.measured
        self.compiled, self.recompute = compiled, recompute
        for graph in (self.graph, update.graph):
            backend.traits.refuse_unsupported(graph, compiled=compiled)
        self.variables = {**self.graph.variables, **update.graph.variables}
        self.arrays = backend.hold(self.variables, arrays)
        """Valid until the next update, which may overwrite them or take their memory."""

    @abstractmethod
    def accumulate(self, micro_batches: MicroBatches, seed: int) -> tuple[Totals, Checks]:
        """Run the model on each micro-batch, which also advances the model's own state."""

    @abstractmethod
    def apply(self, totals: Totals, lr: float, seed: int) -> Array:
        """Move the weights. Gives the norm of the mean gradient."""

    def step(self, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        """One update on the mean loss over all the micro-batches together."""
        totals, checks = self.accumulate(micro_batches, seed)
        return Outcome(totals[LOSS_SUM], totals[LOSS_COUNT], self.apply(totals, lr, seed), checks)

    def watched_step(
        self,
        micro_batches: MicroBatches,
        lr: float,
        seed: int,
        watch: Callable[[dict[str, Array]], None],
    ) -> Outcome:
        """`step`, to the same bits. `watch` is given the `gradients` before the weights move."""
        if type(self).step is Learner.step:
            totals, checks = self.accumulate(micro_batches, seed)
            watch(self.gradients(totals))
            norm = self.apply(totals, lr, seed)
            return Outcome(totals[LOSS_SUM], totals[LOSS_COUNT], norm, checks)
        # A step that is one program shows no gradients, and two programs would round otherwise.
        before = {name: self.arrays[name] for name in self.graph.updates}
        watch(self.gradients(self.dry_run(micro_batches, seed)))
        self.arrays.update(before)
        return self.step(micro_batches, lr, seed)

    def dry_run(self, micro_batches: MicroBatches, seed: int) -> Totals:
        """The totals that `step` would come to. It advances the model's own state."""
        return self.accumulate(micro_batches, seed)[0]

    def gradients(self, totals: Totals) -> dict[str, Array]:
        """Those of the loss's sum, by their weights' names, and in the form that `state` has."""
        return {name: totals[f"gradient.{name}"] for name in self.update.differentiated}

    def micro_batch_seed(self, seed: int, index: int) -> int:
        """What this worker's random ops draw from, in an update that is given `seed`."""
        return derive_seed(seed, index)

    def compiled_bytes(self, batch: Mapping[str, NDArray[Any]]) -> int | None:
        """The most memory that an update takes, if the compiler can tell without running it."""
        return None

    def bucket(self, length: int) -> int:
        """The length to pad a ragged batch to."""
        return coarse_length(length) if self.compiled else self.backend.bucket(length)

    def state(self) -> dict[str, Array]:
        """Every variable, as `backend` runs a graph on them."""
        return self.arrays

    def assign(self, arrays: Mapping[str, Weight]) -> None:
        """Replace some of the variables."""
        for name, array in arrays.items():
            self.arrays[name] = self.backend.hold_one(array, self.variables[name].dtype)

    def snapshot(self) -> Arrays:
        """Every variable, on the host."""
        return {name: self.backend.fetch(array) for name, array in self.state().items()}
