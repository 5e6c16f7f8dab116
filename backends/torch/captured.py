"""A whole update as one CUDA graph, for models that are so small that launches bound them.

A replay repeats the kernels of the capture on the same addresses, and runs no Python. So whatever
differs between updates is written beforehand: the batch, the rate, and the generator's seed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from plait.backends.interface import Backend, Result, coarse_length, derive_seed
from plait.backends.interpreter import Frame, bind_sizes, instruction
from plait.backends.learner import MicroBatches, Outcome, Totals
from plait.backends.torch.learner import TorchLearner
from plait.backends.torch.modules import LOWERINGS, LayerModule
from plait.backends.torch.rules import overwrite
from plait.errors import StepError
from plait.ops.graph import Graph, Node, nodes
from plait.ops.lazy import Weight
from plait.ops.update import Update

Work: TypeAlias = Callable[[], Outcome]
Inputs: TypeAlias = Sequence[Mapping[str, Tensor]]


class CudaGraphs:
    """Captures work. Its graphs share their memory, so a replay overwrites what another gave."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> tuple[Outcome, Work]:
        """Does the work once, and gives its outcome and a function that does it again."""
        # That first time compiles, and makes the libraries' workspaces for this stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            first = work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        try:
            # Another thread may be writing a checkpoint.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                outcome = work()
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            hint = "set backend.cuda_graph=false"
            raise StepError(f"the update could not be captured: {cause}", hint=hint) from error

        def replay() -> Outcome:
            graph.replay()
            return outcome

        return first, replay


class CapturedLearner(TorchLearner):
    """Captures its update once for each shape of the batch. Every variable keeps its address."""

    def __init__(
        self,
        backend: Backend,
        update: Update,
        arrays: Mapping[str, Weight],
        capture: Callable[[Work], tuple[Outcome, Work]],
        **options: bool,
    ) -> None:
        super().__init__(backend, update, arrays, **options)
        self._capture = capture
        self._rate: Any = backend.full((), 0, update.graph.inputs["lr"].dtype)
        self._replays: dict[Hashable, tuple[Inputs, Work]] = {}

    def build(self, lowered: Graph) -> LayerModule:
        """Tables become inputs that stay on the device, since a graph cannot copy from the host."""
        frame = Frame({}, self.backend.target)
        tables = {f"table {i}": n for i, n in enumerate(nodes(lowered.body)) if _is_table(n)}
        self._tables = {key: instruction(n, LOWERINGS).function(frame) for key, n in tables.items()}
        self.lowered = replace(
            lowered,
            inputs={**lowered.inputs, **{key: node.outputs[0] for key, node in tables.items()}},
            body=tuple(node for node in nodes(lowered.body) if not _is_table(node)),
        )
        return super().build(self.lowered)

    def bucket(self, length: int) -> int:
        return coarse_length(length)

    def step(self, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        inputs = [self.backend.feed(self.graph, batch) for batch in micro_batches]
        shapes = tuple((name, x.shape) for batch in inputs for name, x in batch.items())
        self._rate.fill_(lr)
        if self._random:  # A replay reads the generator's seed, and starts from its offset.
            torch.manual_seed(derive_seed(seed, 0))
        if shapes not in self._replays:
            first, replay = self._capture(partial(self._in_place, inputs))
            self._replays[shapes] = inputs, replay
            return _copied(first)
        buffers, replay = self._replays[shapes]
        for buffer, batch in zip(buffers, inputs, strict=True):
            for name, array in batch.items():
                buffer[name].copy_(array)
        return _copied(replay())

    def dry_run(self, micro_batches: MicroBatches, seed: int) -> Totals:
        torch.manual_seed(self.micro_batch_seed(seed, 0))
        inputs: Any = [self.backend.feed(self.graph, batch) for batch in micro_batches]
        return super().dry_run(inputs, seed)

    def forward(self, batch: Mapping[str, Any], seed: int) -> Result:
        """The batch is on the device already, and `step` has set the seed."""
        given = {**self.arrays, **self._tables, **batch}
        frame = Frame(bind_sizes(self.lowered.inputs, given), self.backend.target)
        return Result.of(self.lowered, self.module(frame, *[given[n] for n in self._arguments]))

    def _in_place(self, inputs: Any) -> Outcome:
        before = dict(self.arrays)
        outcome = super().step(inputs, self._rate, 0)
        if replaced := [name for name, array in before.items() if self.arrays[name] is not array]:
            with torch.no_grad():
                overwrite([before[n] for n in replaced], [self.arrays[n] for n in replaced])
        self.arrays.update(before)
        return outcome


def _is_table(node: Node) -> bool:
    return node.operation.name == "table"


def _copied(outcome: Outcome) -> Outcome:
    """The loop reads an outcome only at the next log point."""
    total, count, norm = (figure.clone() for figure in outcome[:3])
    return Outcome(total, count, norm, [tuple(x.clone() for x in own) for own in outcome.checks])
