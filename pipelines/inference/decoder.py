"""Runs a language model on a backend, computing each token's keys and values only once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from plait.backends.interface import Backend, Executable
from plait.backends.interpreter import Array
from plait.ops import tensor as T
from plait.ops.graph import Arrays, Graph
from plait.ops.lazy import Weights
from plait.ops.passes import select
from plait.ops.sizes import symbol
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.pipelines.inference.kv_cache import FILLED, Decoding, decoding
from plait.pipelines.inference.next_token import LOGITS, PICKS, POSITIONS
from plait.pipelines.inference.prefix_tree import shared_length
from plait.pipelines.models.model import Model

_LEAST_CAPACITY = 128
_CHUNK, _CHUNK_OF_ALL_ROWS = 512, 4096
"""The most tokens of prompts to take in one call, which bounds the activations."""


class Decoder:
    """Gives the next token's logits for one text, from a pass over the whole of it."""

    def __init__(self, plan: Decoding, weights: Weights, backend: Backend) -> None:
        self.plan, self._backend = plan, backend
        self._graph = backend.fitted(plan.graph, weights)
        self._execute = backend.compile(self._graph)
        self._arrays = backend.hold(self._graph.variables, weights)
        self.rows: list[int] = []
        """The number of the text that each row of the latest logits is for."""

    def logits(self, texts: Mapping[int, list[int]]) -> Array:
        """[rows, 1, vocab]. A row may be for a text that is no longer among these."""
        self.rows, (text,) = list(texts), texts.values()
        inputs = {**self.plan.model.inputs([text]), PICKS: np.array([len(text) - 1])}
        return self._call(self._graph, self._execute, inputs)[LOGITS]

    def _call(self, graph: Graph, execute: Executable, inputs: Arrays) -> dict[str, Array]:
        result = execute(self._arrays | self._backend.feed(graph, inputs), 0)
        self._arrays |= {name: result.outputs[name] for name in self.plan.caches}
        self._backend.verify(graph, result.checks)
        return result.outputs


class CachedDecoder(Decoder):
    """Takes many texts, of any lengths. What a row's cache holds of its text is not computed again.

    Padding is written to the cache after a row's text, and is overwritten before it is seen.
    """

    def __init__(self, plan: Decoding, weights: Weights, backend: Backend) -> None:
        super().__init__(plan, weights, backend)
        self._prefill_graph = select(self._graph, plan.caches)
        self._prefill = backend.compile(self._prefill_graph)
        self._gathers: dict[TensorType, Executable] = {}
        self._capacity, self._cached = 1, [list[int]()]
        for name in plan.caches:
            cache = plan.graph.inputs[name]
            self._arrays[name] = backend.full((1, 1, *map(int, cache.shape[2:])), 0, cache.dtype)

    def logits(self, texts: Mapping[int, list[int]]) -> Array:
        capacity = self._capacity_for(max(map(len, texts.values())))
        if texts.keys() <= set(self.rows):
            self._make_room(texts, capacity)
        else:
            self._begin(texts, capacity)
        windows = [texts.get(number, [0]) for number in self.rows]
        self._fill([window[:-1] for window in windows])
        positions = np.array([[len(window) - 1] for window in windows])
        inputs = self._inputs([window[-1:] for window in windows], positions)
        logits = self._call(self._graph, self._execute, inputs)[LOGITS]
        self._cached = [list(window) for window in windows]
        return logits

    def _begin(self, texts: Mapping[int, list[int]], capacity: int) -> None:
        """What all of them start with, such as few-shot examples, is computed in one row."""
        first = next(iter(texts.values()))
        common = min(shared_length(first, text[:-1]) for text in texts.values())
        self._rearrange([0], capacity)
        self._fill([first[:common]])
        self._rearrange([0] * len(texts), capacity)
        self.rows = list(texts)

    def _make_room(self, texts: Mapping[int, list[int]], capacity: int) -> None:
        """Rows that have ended are dropped several at a time, as that copies the whole cache."""
        needed = min(self._backend.bucket(len(texts)), len(self.rows))
        if capacity > self._capacity or 4 * needed <= 3 * len(self.rows):
            live_first = sorted(range(len(self.rows)), key=lambda row: self.rows[row] not in texts)
            self._rearrange(live_first[:needed], max(capacity, self._capacity))
            self.rows = [self.rows[row] for row in live_first[:needed]]

    def _fill(self, texts: list[list[int]]) -> None:
        """Bring each row's cache to hold its text."""
        stale = [
            (shared_length(cached, text), len(text))
            for cached, text in zip(self._cached, texts, strict=True)
            if cached[: len(text)] != text
        ]
        if stale and self.plan.caches:
            first, end = min(kept for kept, _ in stale), max(length for _, length in stale)
            self._cached = [text[:first] for text in texts]
            chunk = max(1, min(_CHUNK, _CHUNK_OF_ALL_ROWS // len(texts)))
            for start in range(first, end, chunk):
                length = min(self._backend.bucket(end - start), chunk, self._capacity - start)
                parts = [text[start : start + length] for text in texts]
                tokens = [part + [0] * (length - len(part)) for part in parts]
                positions = np.tile(np.arange(start, start + length), (len(texts), 1))
                self._call(self._prefill_graph, self._prefill, self._inputs(tokens, positions))
        self._cached = texts

    def _inputs(self, tokens: Sequence[Sequence[int]], positions: np.ndarray) -> Arrays:
        filled = self._capacity if self._backend.traits.always_compiled else positions.max() + 1
        return {**self.plan.model.inputs(tokens), POSITIONS: positions, FILLED: np.arange(filled)}

    def _capacity_for(self, length: int) -> int:
        """Caches double as they fill: a short text does not pay for a long context."""
        wanted = max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
        return min(wanted, self.plan.model.model.context or wanted)

    def _rearrange(self, rows: list[int], capacity: int) -> None:
        """Make each cache of these of its rows, which may repeat, and of another capacity."""
        columns = np.minimum(np.arange(capacity), self._capacity - 1)
        slots = self._backend.place(np.array(rows)[:, None] * self._capacity + columns, "int64")
        for name in self.plan.caches:
            cache = self.plan.graph.inputs[name].type
            if cache not in self._gathers:
                self._gathers[cache] = self._backend.compile(_gather(cache))
            result = self._gathers[cache]({"cache": self._arrays[name], "slots": slots}, 0)
            self._arrays[name] = result.outputs["cache"]
        self._capacity, self._cached = capacity, [self._cached[row][:capacity] for row in rows]


def open_decoder(model: Model, weights: Weights, backend: Backend) -> Decoder:
    plan = decoding(model)
    return (Decoder if plan.obstacle else CachedDecoder)(plan, weights, backend)


def _gather(cache: TensorType) -> Graph:
    flat = (cache.shape[0] * cache.shape[1], *cache.shape[2:])
    slots = TensorType("int64", (symbol("new_rows"), symbol("new_capacity")))
    return trace(
        lambda cache, slots: {"cache": T.take(cache.reshape(*flat), slots)},
        {"cache": cache, "slots": slots},
    )
