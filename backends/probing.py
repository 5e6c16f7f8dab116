"""Summarises a model's activations, weights or gradients on the device, and changes none."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from plait.backends.interface import Backend
from plait.backends.interpreter import Array, bind_sizes
from plait.backends.process_group import ALONE, ProcessGroup
from plait.ops.graph import Graph, Origin, Variable
from plait.ops.module_call import with_module_attributes
from plait.ops.probes import SUMMARIES, Probe, fused_away, probes_of, summarising, with_summaries
from plait.ops.sizes import evaluate

K = TypeVar("K")


class Summary(NamedTuple):
    """Of the elements of one tensor, or of several."""

    size: int
    squares: float
    least: float
    greatest: float

    @property
    def is_finite(self) -> bool:
        return not (math.isnan(self.squares) or math.isinf(self.least) or math.isinf(self.greatest))

    @property
    def is_masked(self) -> bool:
        """Whether it has -inf, and nothing else that is not finite."""
        return self.least == -math.inf and self.greatest < math.inf and not math.isnan(self.squares)


def merged(summaries: Iterable[tuple[K, Summary]]) -> dict[K, Summary]:
    """One for all that have the same key."""
    found: dict[K, Summary] = {}
    for key, new in summaries:
        if old := found.get(key):
            extremes = min(old.least, new.least), max(old.greatest, new.greatest)
            new = Summary(old.size + new.size, old.squares + new.squares, *extremes)
        found[key] = new
    return found


class ArraySummariser:
    """Summarises variables, or their gradients. Workers that hold shards of them all call it."""

    def __init__(self, backend: Backend, variables: Mapping[str, Variable]) -> None:
        self._backend, self._graph = backend, summarising(variables)
        self._execute = backend.compile(self._graph)

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Summary]:
        inputs = self._graph.inputs
        result = self._execute({name: arrays[name] for name in inputs}, 0)
        rows = self._backend.fetch(result.outputs[SUMMARIES]).tolist()
        pairs = zip(inputs.items(), rows, strict=True)
        return {name: Summary(int(value.type.size), *row) for (name, value), row in pairs}


class ActivationSummariser:
    """Runs a forward pass of its own, so the program that trains stays as it is."""

    def __init__(
        self, backend: Backend, graph: Graph, group: ProcessGroup = ALONE, *, layers_only: bool
    ) -> None:
        """`group` are the workers that each have some of a batch's rows."""
        self._backend, self._group, self._layers_only = backend, group, layers_only
        self._probes = probes_of(graph)
        if layers_only:  # There may be no room for logits that training itself never holds.
            unmade = fused_away(backend.traits.with_fused_heads(graph))
            self._probes = {p: x for p, x in self._probes.items() if p.is_layer and x not in unmade}
        self._graph = with_summaries(graph, list(self._probes.values()))
        self._execute = backend.compile(with_module_attributes(self._graph, report=self._report))
        self._in_module: list[tuple[Probe, int, Array]] = []

    def __call__(
        self,
        variables: Mapping[str, Array],
        batches: Iterable[tuple[Mapping[str, NDArray[Any]], int]],
    ) -> dict[Probe, Summary]:
        """Collective. Each batch comes with its seed. The result is in the order of computing."""
        found: list[tuple[Probe, Summary]] = []
        state, fetch = dict(variables), self._backend.fetch
        for batch, seed in batches:
            self._in_module = []
            result = self._execute(state | self._backend.feed(self._graph, batch), seed)
            state |= result.updates
            found += [(p, Summary(size, *fetch(row).tolist())) for p, size, row in self._in_module]
            if self._probes:
                sizes = bind_sizes(self._graph.inputs, batch)
                rows = fetch(result.outputs[SUMMARIES]).tolist()
                for (probe, value), row in zip(self._probes.items(), rows, strict=True):
                    found.append((probe, Summary(evaluate(value.type.size, sizes), *row)))
        return merged(self._of_all_workers(merged(found)))

    def _report(self, origin: Origin, is_layer: bool, size: int, row: Array) -> None:
        """A torch module calls it for each submodule, of which no more is known than the output."""
        if is_layer or not self._layers_only:
            probe = Probe(origin, -1 - len(self._in_module), is_layer, may_mask=True)
            self._in_module.append((probe, size, row))

    def _of_all_workers(self, own: Mapping[Probe, Summary]) -> list[tuple[Probe, Summary]]:
        plain = [[astuple(probe.origin), *probe[1:], summary] for probe, summary in own.items()]
        return [
            (Probe(Origin(*origin), number, is_layer, may_mask, tuple(reads)), Summary(*summary))
            for message in self._group.gather(json.dumps(plain).encode())
            for origin, number, is_layer, may_mask, reads, summary in json.loads(message)
        ]
