"""A model's weights and optimizer state on a device, and the update that moves them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.backends.interface import Backend, Gradient, derive_seed
from plait.backends.interpreter import Array
from plait.ops.graph import Arrays, Graph
from plait.ops.passes import select
from plait.ops.update import Update

LOSS_SUM, LOSS_COUNT = "loss.sum", "loss.count"


class Outcome(NamedTuple):
    """One update's figures. They stay on the device until someone wants to read them."""

    loss_sum: Array
    count: Array  # type: ignore[assignment]
    gradient_norm: Array
    checks: list[tuple[Array, ...]]
    """One entry for each micro-batch, to be given to `Backend.verify`."""


class Learner:
    """Written with the backend's general calls. A backend may subclass it to fuse them."""

    def __init__(self, backend: Backend, model: Graph, update: Update, arrays: Arrays) -> None:
        """`arrays` has every variable of the model and of the update."""
        self.backend, self.update = backend, update
        self.graph = select(model, [LOSS_SUM, LOSS_COUNT])
        variables = {**model.variables, **update.graph.variables}
        self.arrays: dict[str, Array] = {
            name: backend.place(arrays[name], variable.value.dtype)
            for name, variable in variables.items()
        }
        self._differentiate = backend.compile(self.graph, Gradient(LOSS_SUM, model.trainable))
        self._update = backend.compile(update.graph)

    def step(
        self, micro_batches: Sequence[Mapping[str, NDArray[Any]]], lr: float, seed: int
    ) -> Outcome:
        """One update on the mean loss over all the micro-batches together."""
        gradients: dict[str, Array] = {}
        loss, count, checks = 0, 0, []
        for index, batch in enumerate(micro_batches):
            inputs = self.backend.feed(self.graph, batch)
            result = self._differentiate(self.arrays | inputs, derive_seed(seed, index))
            self.arrays.update(result.updates)
            for name, gradient in result.gradients.items():
                gradients[name] = gradients[name] + gradient if index else gradient
            loss = loss + result.outputs[LOSS_SUM].sum()
            count = count + result.outputs[LOSS_COUNT].sum()
            checks.append(result.checks)
        return Outcome(loss, count, self.apply(gradients, count, lr), checks)

    def apply(self, gradients: Mapping[str, Array], count: Array, lr: float) -> Array:
        """Move the weights by gradients that were summed over `count` items. Gives their norm."""
        rate = self.backend.place(np.asarray(lr), self.update.graph.inputs["lr"].dtype)
        inputs = {f"gradient.{name}": gradient for name, gradient in gradients.items()}
        inputs |= {"lr": rate, "count": count + 0 * rate}  # The count, as a float.
        result = self._update(self.arrays | inputs, 0)
        norm = result.outputs.pop("gradient_norm")
        self.arrays.update(result.outputs | result.updates)
        return norm

    def snapshot(self) -> Arrays:
        """Every variable, on the host."""
        return {name: self.backend.fetch(array) for name, array in self.arrays.items()}
