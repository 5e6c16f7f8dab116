"""Computes some of a model's outputs for rows of any lengths, in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from plait.backends.interface import Backend
from plait.ops.graph import Arrays, Graph
from plait.ops.lazy import Weights
from plait.ops.padding import padding_reader
from plait.ops.sizes import symbols
from plait.pipelines.data.task import PerToken

_TOKENS_A_ROW = 256
"""Longer rows make a batch smaller, so that its memory stays about the same."""


class Forward:
    """A graph with its weights in place. Padding reaches neither a row's values nor its shapes."""

    def __init__(
        self,
        graph: Graph,
        columns: Mapping[str, str],
        ragged: Mapping[str, PerToken],
        pad_id: int,
        weights: Weights,
        backend: Backend,
    ) -> None:
        """`columns` has the column of each input, and `ragged` how some columns are padded."""
        self._graph, self._ragged, self._backend = graph, ragged, backend
        self._padding = {n: pad_id if how.pad is None else how.pad for n, how in ragged.items()}
        self._call = backend.bind(backend.fitted(graph, weights), weights)
        self._columns = {name: columns[name] for name in graph.inputs}
        shapes = {columns[name]: value.shape for name, value in graph.inputs.items()}
        lengths = {name: shapes[name][1] for name in ragged if name in shapes}
        self._fixed = {name: size for name, size in lengths.items() if isinstance(size, int)}
        self._axes = {str(size): name for name, size in lengths.items() if name not in self._fixed}
        sizes = {size for value in graph.outputs.values() for size in value.shape[1:]}
        trimmable = all(str(n) in self._axes or not symbols(n) & self._axes.keys() for n in sizes)
        self._pads = trimmable and self._ignores_padding()
        """Otherwise, only rows of one length share a batch."""

    def on_batch(self, batch: Mapping[str, np.ndarray]) -> Arrays:
        return self._call({name: batch[column] for name, column in self._columns.items()}, 0)

    def on_rows(
        self, rows: Sequence[Arrays], batch_size: int, context: int | None
    ) -> dict[str, list[np.ndarray]]:
        """Each output, for each row in order. No row is longer than `context`."""
        found: dict[int, Arrays] = {}
        for numbers in self._batches(rows, batch_size):
            batch = [rows[number] for number in numbers]
            if self._backend.traits.always_compiled:  # It compiles each shape, so there are few.
                batch += batch[-1:] * ((1 << (len(batch) - 1).bit_length()) - len(batch))
            outputs = self.on_batch(self._collated(batch, context))
            for place, number in enumerate(numbers):
                own = outputs.items()
                found[number] = {n: self._trimmed(n, a[place], rows[number]) for n, a in own}
        return {name: [found[n][name] for n in range(len(rows))] for name in self._graph.outputs}

    def _ignores_padding(self) -> bool:
        taken = {column: name for name, column in self._columns.items()}
        own = {column: how for column, how in self._ragged.items() if column in taken}
        # With no mask it may look for a pad token, and only its training knew which.
        if any(how.pad is None and how.mask not in taken for how in own.values()):
            return False
        masks = {taken[how.mask] for how in own.values() if how.mask in taken}
        padding = {taken[column]: self._padding[column] for column in own} | dict.fromkeys(masks, 0)
        return padding_reader(self._graph, padding, masks) is None

    def _batches(self, rows: Sequence[Arrays], batch_size: int) -> Iterator[list[int]]:
        """Of like lengths, and the longest first."""

        def lengths(number: int) -> list[int]:
            return [len(rows[number][name]) for name in self._axes.values()]

        order = sorted(range(len(rows)), key=lengths, reverse=True)
        for _, group in groupby(order, lambda number: self._pads or lengths(number)):
            left = list(group)
            while left:
                most = batch_size * _TOKENS_A_ROW // max([1, *lengths(left[0])])
                count = min(batch_size, max(1, most))
                yield left[:count]
                del left[:count]

    def _collated(self, rows: Sequence[Arrays], context: int | None) -> Arrays:
        batch = {
            n: np.stack([row[n] for row in rows]) for n in rows[0].keys() - self._ragged.keys()
        }
        for name, how in ((n, how) for n, how in self._ragged.items() if n in rows[0]):
            lengths = np.array([len(row[name]) for row in rows])
            width = longest = int(lengths.max())
            if self._pads:
                width = max(longest, min(self._backend.bucket(longest), context or 2 * longest))
            width, first = self._fixed.get(name, width), rows[0][name]
            mask = np.arange(width) < lengths[:, None]
            batch[name] = np.full((*mask.shape, *first.shape[1:]), self._padding[name], first.dtype)
            batch[name][mask] = np.concatenate([row[name] for row in rows])
            batch.setdefault(how.mask, mask)
        return batch

    def _trimmed(self, name: str, array: np.ndarray, row: Arrays) -> np.ndarray:
        columns = (self._axes.get(str(size)) for size in self._graph.outputs[name].shape[1:])
        return array[tuple(slice(len(row[column]) if column else None) for column in columns)]
