"""Two threads that each train on half of a batch's rows, instead of sharing every operation.

A small model's operations are short. Threads that share each one spend much of it waiting for each
other, and one idles while the other runs Python. In lanes they meet once in an update.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from plait.backends.interpreter import bind_sizes
from plait.backends.learner import Checks, MicroBatches, Outcome, Totals
from plait.backends.torch.backend import TorchBackend, gradients_of
from plait.backends.torch.learner import TorchLearner
from plait.ops.costs.worker import Worker
from plait.ops.graph import Arrays, Graph, nodes
from plait.ops.mixing import mixer
from plait.ops.passes import select
from plait.ops.sizes import Symbolic, evaluate
from plait.ops.update import LOSS_COUNT, LOSS_SUM, Update

_LANES = 2
"""More would queue for Python's lock, and have not been measured."""
_LEAST_ELEMENTS_A_NODE = 15_000
"""Computed outside the matmuls. With fewer, running the Python twice costs more than lanes save."""
_MOST_GRADIENT_BYTES = 64 * 2**20
"""Each lane has gradients of its own."""


def suits_lanes(model: Graph, update: Update) -> bool:
    """Nobody asked for the batch to be split, so the graph must prove that it may be."""
    measured = update.measured
    if measured.placement_sensitive or measured.updates:
        return False
    if measured.outputs.keys() != {LOSS_SUM, LOSS_COUNT}:
        return False
    weights = (measured.parameters[name].value for name in update.differentiated)
    if sum(evaluate(weight.type.nbytes, {}) for weight in weights) > _MOST_GRADIENT_BYTES:
        return False
    losses = select(model, (LOSS_SUM, LOSS_COUNT))
    shapes = [value.shape for value in (*measured.inputs.values(), *losses.outputs.values())]
    rows = shapes[-1][0] if shapes[-1] else None
    if not isinstance(rows, Symbolic) or any(s[:1] != (rows,) or rows in s[1:] for s in shapes):
        return False
    return mixer(losses, rows) is None


class LanedLearner(TorchLearner):
    """For a model that `suits_lanes`. Whether it uses them depends on shapes and threads alone."""

    def __init__(
        self, backend: TorchBackend, update: Update, arrays: Arrays, **options: bool
    ) -> None:
        super().__init__(backend, update, arrays, **options)
        self._elements = Worker(self.lowered, update).work.elementwise
        self._least_elements = _LEAST_ELEMENTS_A_NODE * len(list(nodes(self.lowered.body)))
        self._traced: set[Hashable] = set()

    def step(self, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        if torch.get_num_threads() != _LANES or not all(map(self._repays, micro_batches)):
            return super().step(micro_batches, lr, seed)
        # All of it, since OpenMP's idle thread would spin on a lane's core after a shared part.
        first, _ = self._lanes
        return first.submit(self._step_in_lanes, micro_batches, lr, seed).result()

    def _step_in_lanes(self, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        own, others = zip(*map(_halves, micro_batches), strict=True)
        shapes = tuple(array.shape for batch in own for array in batch.values())
        pending = self._lanes[1].submit(self._tally, others)
        if self.compiled and shapes not in self._traced:  # Only one thread may trace at a time.
            pending.result()
            self._traced.add(shapes)
        (totals, checks), (more, more_checks) = self._tally(own), pending.result()
        totals = _added(totals, more)
        norm = self.apply(totals, lr, seed)
        return Outcome(totals[LOSS_SUM], totals[LOSS_COUNT], norm, checks + more_checks)

    def _tally(self, micro_batches: MicroBatches) -> tuple[Totals, Checks]:
        """As `accumulate`, but it writes to nothing that the other lane can see."""
        weights = {f"gradient.{name}": self.parameters[name] for name in self.update.differentiated}
        totals: Totals = {}
        checks = []
        for batch in micro_batches:
            result = self.forward(batch, seed=0)
            found = {name: output.detach() for name, output in result.outputs.items()}
            found |= gradients_of(result.outputs[LOSS_SUM], weights)
            totals = _added(totals, found) if totals else found
            checks.append(tuple(part.detach() for part in result.checks))
        return totals, checks

    def _repays(self, batch: Mapping[str, NDArray[Any]]) -> bool:
        sizes = bind_sizes(self.graph.inputs, batch)
        even = all(len(array) % _LANES == 0 for array in batch.values())
        return even and evaluate(self._elements, sizes) >= self._least_elements

    @cached_property
    def _lanes(self) -> list[ThreadPoolExecutor]:
        lanes = [ThreadPoolExecutor(1, "lane") for _ in range(_LANES)]
        for lane in lanes:
            lane.submit(_keep_to_one_thread).result()
        torch.set_num_threads(_LANES)  # The last number set is the default for new threads.
        return lanes


def _keep_to_one_thread() -> None:
    torch.get_num_threads()  # A thread's first call sets its number to the default.
    torch.set_num_threads(1)


def _halves(batch: Mapping[str, NDArray[Any]]) -> tuple[dict[str, NDArray[Any]], ...]:
    first = {name: array[: len(array) // 2] for name, array in batch.items()}
    return first, {name: array[len(array) // 2 :] for name, array in batch.items()}


def _added(first: Totals, second: Totals) -> Totals:
    """Not in place: autograd may give two weights one and the same gradient."""
    return {name: total + second[name] for name, total in first.items()}
