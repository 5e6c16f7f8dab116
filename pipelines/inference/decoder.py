"""Runs a language model on a backend, computing each token's keys and values only once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait.backends.interface import Backend
from plait.backends.interpreter import Array
from plait.ops.lazy import Weights
from plait.pipelines.data.types import TOKENS
from plait.pipelines.inference.kv_cache import LAST, LOGITS, POSITIONS, decoding
from plait.pipelines.models.model import Model

_LEAST_CAPACITY = 128
_CHUNK = 512
"""The most tokens of a prompt to take in one call, which bounds the attention scores."""


class Decoder:
    """Gives the next token's logits, and keeps the key-value cache between calls."""

    def __init__(self, model: Model, weights: Weights, backend: Backend) -> None:
        self.backend, self.plan, self._context = backend, decoding(model), model.context
        graph = backend.fitted(self.plan.graph, weights)
        self._execute, self._arrays = backend.compile(graph), backend.hold(graph.variables, weights)
        self._cached: list[int] = []
        self._capacity = 0

    def logits(self, tokens: Sequence[int]) -> Array:
        """[1, 1, vocab] for what follows the last `context` of the tokens.

        However much of that window's start the previous call shared is not computed again.
        """
        window = list(tokens[-self._context :] if self._context else tokens)
        if self.plan.obstacle:
            return self._call(window, 0, len(window))
        pairs = zip(self._cached, window[:-1], strict=False)
        differing = (index for index, (old, new) in enumerate(pairs) if old != new)
        kept = next(differing, min(len(self._cached), len(window) - 1))
        self._reserve(len(window))
        self._cached = window[:kept]
        for start in range(kept, len(window), _CHUNK):
            chunk = window[start : start + _CHUNK]
            # What padding writes to the cache is in the future, and is overwritten before then.
            length = min(self.backend.bucket(len(chunk)), self._capacity - start)
            logits = self._call(chunk, start, 1 if len(chunk) == 1 else length)
            self._cached += chunk
        return logits

    def _call(self, tokens: list[int], start: int, length: int) -> Array:
        graph, columns = self.plan.graph, self.plan.columns
        inputs = {
            columns[TOKENS]: np.array([tokens + [0] * (length - len(tokens))]),
            columns.get("mask", ""): np.ones((1, length), bool),
            POSITIONS: np.arange(start, start + length),
            LAST: np.array([len(tokens) - 1]),
        }
        for name in inputs.keys() & graph.inputs.keys():
            self._arrays[name] = self.backend.place(inputs[name], graph.inputs[name].dtype)
        result = self._execute(self._arrays, start)
        self.backend.verify(graph, result.checks)
        self._arrays |= {name: result.outputs[name] for name in self.plan.caches}
        return result.outputs[LOGITS]

    def _reserve(self, length: int) -> None:
        """Caches double as they fill: a short text does not pay for a long context."""
        if length <= self._capacity:
            return
        wanted = max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
        capacity = min(wanted, self._context or wanted)
        for name in self.plan.caches:
            cache = self.plan.graph.inputs[name]
            batch, heads, _, depth = cache.shape
            grown = np.zeros((int(batch), int(heads), capacity, int(depth)), np.float32)
            if self._capacity:
                grown[:, :, : self._capacity] = self.backend.fetch(self._arrays[name])
            self._arrays[name] = self.backend.place(grown, cache.dtype)
        self._capacity = capacity
