"""What JAX and MLX share: a graph is a pure function, which the framework transforms."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.backends.interface import Backend, Executable, Gradient, Result, derive_seed
from plait.backends.interpreter import Array
from plait.backends.learner import Checks, Learner, MicroBatches, Outcome, Totals
from plait.ops.graph import Graph
from plait.ops.lazy import Weight
from plait.ops.update import LOSS_COUNT, LOSS_SUM, Update

Named: TypeAlias = dict[str, Array]
Pure: TypeAlias = Callable[[Mapping[str, Array], Array], Result]
"""Takes the arrays and a key from `random_key`."""


def random_key(seed: int) -> NDArray[np.uint32]:
    """Both frameworks' generators are keyed by two words."""
    return np.array(divmod(seed, 2**32), np.uint32)


class FunctionalBackend(Backend):
    """A backend whose framework differentiates and compiles pure functions."""

    @abstractmethod
    def pure(self, lowered: Graph, gradient: Gradient | None = None) -> Pure: ...

    @abstractmethod
    def stage(
        self, function: Callable[..., Any], *, donate: bool = False, compiled: bool = False
    ) -> Callable[..., Any]:
        """Make a pure function of trees of arrays run on the device.

        With `donate`, it may take the memory of its first argument for its results.
        """

    def memory_of(self, staged: Callable[..., Any], *arguments: Any) -> int | None:
        """The most bytes that a call holds at once, if the compiler tells."""
        return None

    def load(self, lowered: Graph, gradient: Gradient | None = None) -> Executable:
        staged, names = self.stage(self.pure(lowered, gradient)), tuple(lowered.sources)

        def execute(arrays: Mapping[str, Array], seed: int) -> Result:
            result = staged(
                {n: arrays[n] for n in names if n in arrays}, self.place(random_key(seed))
            )
            # JAX gives dictionaries back sorted.
            return result._replace(outputs={n: result.outputs[n] for n in lowered.outputs})

        return execute

    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], **options: bool
    ) -> Learner:
        return FunctionalLearner(self, update, arrays, **options)


class FunctionalLearner(Learner):
    """An update on one micro-batch is one program. On more, it is one for each and one to move."""

    backend: FunctionalBackend

    def __init__(
        self,
        backend: FunctionalBackend,
        update: Update,
        arrays: Mapping[str, Weight],
        **options: bool,
    ) -> None:
        super().__init__(backend, update, arrays, **options)
        lower = backend.traits.lower
        gradient = Gradient(LOSS_SUM, update.differentiated, self.recompute)
        measure = backend.pure(lower(self.graph), gradient)
        rules = backend.pure(lower(update.graph))

        def add(totals: Totals, arrays: Named, inputs: Named, key: Array) -> Any:
            result = measure(arrays | inputs, key)
            found = result.outputs | {f"gradient.{n}": g for n, g in result.gradients.items()}
            if totals:
                found = {name: totals[name] + array for name, array in found.items()}
            return found, result.updates, result.checks

        def move(arrays: Named, totals: Totals, lr: Array, key: Array) -> Any:
            result = rules(arrays | totals | {"lr": lr}, key)
            norm = result.outputs.pop("gradient_norm")
            return arrays | result.outputs | result.updates, norm

        def whole(arrays: Named, inputs: Named, key: Array, lr: Array, move_key: Array) -> Any:
            totals, state, checks = add({}, arrays, inputs, key)
            arrays, norm = move(arrays | state, totals, lr, move_key)
            return arrays, totals[LOSS_SUM], totals[LOSS_COUNT], norm, checks

        self._add, self._move, self._whole = (
            backend.stage(f, donate=True, compiled=self.compiled) for f in (add, move, whole)
        )

    def accumulate(self, micro_batches: MicroBatches, seed: int) -> tuple[Totals, Checks]:
        totals: Totals = {}
        checks = []
        for index, batch in enumerate(micro_batches):
            given = self.backend.feed(self.graph, batch), self._key(seed, index)
            totals, state, verdicts = self._add(totals, self.arrays, *given)
            self.arrays.update(state)
            checks.append(verdicts)
        return totals, checks

    def apply(self, totals: Totals, lr: float, seed: int) -> Array:
        self.arrays, norm = self._move(self.arrays, totals, self._rate(lr), self._key(seed))
        return norm

    def step(self, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        if len(micro_batches) > 1:
            return super().step(micro_batches, lr, seed)
        inputs = self.backend.feed(self.graph, micro_batches[0])
        self.arrays, loss, count, norm, checks = self._whole(
            self.arrays, inputs, self._key(seed, 0), self._rate(lr), self._key(seed)
        )
        return Outcome(loss, count, norm, [checks])

    def compiled_bytes(self, batch: Mapping[str, NDArray[Any]]) -> int | None:
        inputs, key = self.backend.feed(self.graph, batch), self._key(0)
        return self.backend.memory_of(self._whole, self.arrays, inputs, key, self._rate(0), key)

    def _key(self, *parts: int) -> Array:
        return self.backend.place(random_key(derive_seed(*parts)))

    def _rate(self, lr: float) -> Array:
        return self.backend.place(np.asarray(lr), self.update.graph.inputs["lr"].dtype)
