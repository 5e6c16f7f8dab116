"""The examples of a split, and how some of them become a batch. `sampler.py` chooses which."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import InputError
from plait.ops.types import IGNORED
from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.storage import rows_file, sources_of, stream_file
from plait.pipelines.data.task import task_of, token_columns
from plait.pipelines.data.types import LABEL, TARGETS, TOKENS, VALIDATION, Column, Dataset

Batch = dict[str, np.ndarray]
Indices = Sequence[int] | np.ndarray


def open_split(
    data: Artifact[Dataset], split: str, *, context: int | None = None, stride: int | None = None
) -> Examples:
    """Memory-map a split. `context` is the most tokens that an example may have."""
    require_split(data.type, split)
    if not any(column.numeric for column in data.type.columns.values()):
        raise InputError("the data is text, not numbers", hint="pass it through tokenizer.encode")
    if data.type.sources:
        sources = sources_of(data, split).items()
        opened = {
            name: open_split(each, split, context=context, stride=stride) for name, each in sources
        }
        return Mixture(data.type, opened)
    if not data.type.document:
        return Rows(data, split, context)
    if context is None or context < 1:
        raise InputError("a continuous text needs a context length of at least 1 to be cut up")
    return Windows(data, split, context, context if stride is None else stride)


def require_split(data: Dataset, split: str) -> None:
    if split not in data.splits:
        hint = "set data.validation, or data.validation_fraction above 0"
        if split != VALIDATION:
            hint = f"it has: {', '.join(data.splits)}"
        raise InputError(f"the data has no {split} split", hint=hint)


class Examples(ABC):
    """The examples of one split. Ragged columns are padded on the right, to the longest row."""

    padding: dict[str, Any]
    """The value that pads each ragged column, masks included."""
    unit: str
    """What `count` counts: "tokens", or "examples"."""
    added: tuple[str, ...] = ()
    """Columns of a training batch that the data does not have, and that the model does not name."""

    def __init__(self, type: Dataset) -> None:
        self._type, self._per_token = type, token_columns(type)
        # Targets are not counted beside the tokens that they go with.
        # Nor can a mask count them, where a row has several sequences side by side.
        given = [n for n, how in self._per_token.items() if how.pad != IGNORED and not how.shape]
        self._token_masks = [mask for mask, of in type.masks.items() if of in given]
        self.counted = [type.masks[mask] for mask in self._token_masks]
        """The columns whose tokens `count` counts."""
        self.unit = "tokens" if self._token_masks else "examples"
        self._stored = {
            name: column
            for name, column in type.columns.items()
            if column.numeric and name not in type.masks
        }
        self.padding = {
            name: np.dtype(column.dtype).type(type.padding.get(name, 0)).item()
            for name, column in type.columns.items()
            if column.ragged
        }

    @abstractmethod
    def __len__(self) -> int:
        """How many examples an evaluation of the whole split takes."""

    @abstractmethod
    def batch(self, indices: Indices) -> Batch:
        """These evaluation examples."""

    @property
    def epoch_size(self) -> int:
        """How many examples an epoch of training visits."""
        return len(self)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many of `unit` each example of an epoch holds."""
        return np.broadcast_to(1, self.epoch_size)

    @property
    def sources(self) -> Mapping[str, Examples]:
        """A mixture's, by name. Any other examples are one source, with no name."""
        return {"": self}

    def by_source(self) -> dict[str, range]:
        """Which evaluation examples are each source's."""
        ends = np.cumsum([len(source) for source in self.sources.values()]).tolist()
        return dict(zip(self.sources, map(range, [0, *ends], ends), strict=False))

    def in_epoch(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """What `training_batch` takes for these examples. `keys` are random, one for each epoch."""
        return numbers

    def training_batch(self, drawn: Indices) -> Batch:
        """The examples for any slice of what the sampler drew."""
        return self.batch(drawn)

    def count(self, batch: Batch) -> int:
        """How many of `unit` a batch holds, without its padding."""
        if self._token_masks:
            return sum(int(batch[mask].sum()) for mask in self._token_masks)
        return len(next(iter(batch.values())))

    def largest_shape(self, name: str) -> tuple[int, ...]:
        """Of one row of a column, in the batch that pads it the most."""
        name = self._type.masks.get(name, name)
        return tuple(self._longest(name) if n is None else n for n in self._stored[name].shape)

    @abstractmethod
    def _longest(self, name: str) -> int: ...

    def _shortest_batch(self, name: str) -> int:
        """The length that a ragged column is padded to at the least."""
        return (self._type.pad_to if name in self._per_token else None) or 1

    def _within(self, indices: Indices) -> np.ndarray:
        array = np.asarray(indices, dtype=np.int64)
        if array.size and not 0 <= array.min() <= array.max() < len(self):
            raise IndexError(f"examples are numbered from 0 to {len(self) - 1}")
        return array

    def _collate(self, values: dict[str, list[np.ndarray]]) -> Batch:
        batch = {name: self._stack(name, rows) for name, rows in values.items()}
        for mask, name in self._type.masks.items():
            lengths = np.array([len(row) for row in values[name]], dtype=np.int64)
            batch[mask] = np.arange(batch[name].shape[1]) < lengths[:, None]
        return batch

    def _stack(self, name: str, rows: list[np.ndarray]) -> np.ndarray:
        column = self._stored[name]
        sizes = [size for size in column.shape if size is not None]
        if not column.ragged:
            return np.array(rows, dtype=column.dtype).reshape(len(rows), *sizes)
        longest = max([self._shortest_batch(name), *map(len, rows)])
        stacked = np.full((len(rows), longest, *sizes), self.padding[name], dtype=column.dtype)
        for into, row in zip(stacked, rows, strict=True):
            into[: len(row)] = row
        return stacked


class Windows(Examples):
    """Windows of a token stream, which between them score every token but the first once."""

    def __init__(self, data: Artifact[Dataset], split: str, context: int, stride: int) -> None:
        super().__init__(data.type)
        if not 1 <= stride <= context:
            raise InputError(
                f"a stride of {stride} does not fit a context of {context}",
                hint=f"set it between 1 and {context}, so that no token is passed over",
            )
        self._tokens = np.asarray(np.load(stream_file(data.path, split), mmap_mode="r"))
        self._context, self._stride = context, stride

    def __len__(self) -> int:
        after_first = max(0, len(self._tokens) - 1 - self._context)
        return 1 + math.ceil(after_first / self._stride)

    def batch(self, indices: Indices) -> Batch:
        numbers = self._within(indices)
        batch = self.training_batch(numbers * self._stride)
        # What the window before has scored is only context here.
        batch[TARGETS][numbers > 0, : self._context - self._stride] = IGNORED
        return batch

    @property
    def epoch_size(self) -> int:
        """One window fewer than fit, which leaves room to start at any offset."""
        return max(1, len(self._tokens) // self._context - 1)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.broadcast_to(self._longest(TOKENS), self.epoch_size)

    def in_epoch(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        offsets = max(1, len(self._tokens) - self.epoch_size * self._context)
        return numbers * self._context + (keys % offsets).astype(np.int64)

    def training_batch(self, drawn: Indices) -> Batch:
        windows = [self._tokens[start : start + self._context + 1] for start in drawn]
        return self._collate({TOKENS: [w[:-1] for w in windows], TARGETS: [w[1:] for w in windows]})

    def _longest(self, name: str) -> int:
        return min(self._context, len(self._tokens) - 1)


class Rows(Examples):
    """The rows of a table, each of which is one example."""

    def __init__(self, data: Artifact[Dataset], split: str, context: int | None) -> None:
        super().__init__(data.type)
        file = pa.ipc.open_file(pa.memory_map(str(rows_file(data.path, split))))
        self._chunks = [file.get_batch(index) for index in range(file.num_record_batches)]
        self._starts = np.cumsum([0, *(chunk.num_rows for chunk in self._chunks)])
        for name in self._per_token:
            if context is not None and self._stored[name].ragged:
                self._refuse_longer_than(context, name, split)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def batch(self, indices: Indices) -> Batch:
        places = self._locate(indices)
        return self._collate(
            {
                name: [_array(chunk.column(name)[row], column) for chunk, row in places]
                for name, column in self._stored.items()
            }
        )

    @cached_property
    def counts(self) -> np.ndarray:
        lengths = [np.concatenate([*self._lengths(name)]) for name in self.counted]
        return np.sum(lengths, axis=0) if lengths else np.broadcast_to(1, len(self))

    def raw(self, indices: Indices) -> list[dict[str, Any]]:
        """These rows' texts, lists of texts and answers, as they were typed."""
        answers, rows = task_of(self._type).answers, []
        for chunk, row in self._locate(indices):
            names = [n for n in chunk.schema.names if n not in self._stored or n in answers]
            rows.append({name: chunk.column(name)[row].as_py() for name in names})
            if self._type.labelled and self._type.labels:
                rows[-1][LABEL] = self._type.labels[chunk.column(LABEL)[row].as_py()]
        return rows

    def _longest(self, name: str) -> int:
        longest = max((int(part.max(initial=0)) for part in self._lengths(name)), default=0)
        return max(self._shortest_batch(name), longest)

    def _lengths(self, name: str) -> Iterator[np.ndarray]:
        """Of a ragged column's rows, a chunk at a time. They are stored flat."""
        entry_size = math.prod(filter(None, self._stored[name].shape))
        for chunk in self._chunks:
            yield np.diff(chunk.column(name).offsets.to_numpy()) // entry_size

    def _locate(self, indices: Indices) -> list[tuple[pa.RecordBatch, int]]:
        numbers = self._within(indices)
        chunks = np.searchsorted(self._starts, numbers, side="right") - 1
        rows = numbers - self._starts[chunks]
        return [(self._chunks[c], r) for c, r in zip(chunks.tolist(), rows.tolist(), strict=True)]

    def _refuse_longer_than(self, context: int, name: str, split: str) -> None:
        if (self._type.pad_to or 0) > context:
            raise InputError(
                f"rows are padded to {self._type.pad_to} tokens, but the context is {context}",
                hint=f"set pad_to on the tokenizer.encode step to {context} or less",
            )
        count = longest = 0
        for lengths in self._lengths(name):
            count += int((lengths > context).sum())
            longest = max(longest, int(lengths.max()))
        if count:
            raise InputError(
                f"{count:,} of {len(self):,} {split} rows are longer than the context of "
                f"{context} tokens; the longest has {longest:,}",
                hint=f"raise the context, or set max_length={context} and truncate=true on the "
                "tokenizer.encode step",
            )


class Mixture(Examples):
    """Several sources, one after another. In training, n of source s is n * len(sources) + s."""

    def __init__(self, type: Dataset, sources: Mapping[str, Examples]) -> None:
        super().__init__(type)
        self._sources, self._parts = sources, list(sources.values())
        self.added = self._parts[0].added
        self.padding |= dict.fromkeys(self.added, 0)

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @property
    def sources(self) -> Mapping[str, Examples]:
        return self._sources

    def batch(self, indices: Indices) -> Batch:
        numbers, starts = self._within(indices), np.cumsum([0, *map(len, self._parts)])
        owners = np.searchsorted(starts, numbers, side="right") - 1
        return self._gather(numbers - starts[owners], owners, lambda source: source.batch)

    def training_batch(self, drawn: Indices) -> Batch:
        numbers, owners = np.divmod(drawn, len(self._parts))
        return self._gather(numbers, owners, lambda source: source.training_batch)

    def _longest(self, name: str) -> int:
        return max(source.largest_shape(name)[0] for source in self._parts)

    def _gather(
        self,
        numbers: np.ndarray,
        owners: np.ndarray,
        reader: Callable[[Examples], Callable[[Indices], Batch]],
    ) -> Batch:
        """Each source's rows in their places, padded to the longest of any."""
        parts = {n: reader(self._parts[n])(numbers[owners == n]) for n in np.unique(owners)}
        batch = {}
        for name in (*self._stored, *self._type.masks, *self.added):
            arrays = {owner: part[name] for owner, part in parts.items()}
            widest = max(arrays.values(), key=lambda array: array.shape[1:])
            shape = (len(numbers), *widest.shape[1:])
            batch[name] = np.full(shape, self.padding.get(name, 0), widest.dtype)
            for owner, array in arrays.items():
                batch[name][owners == owner, *map(slice, array.shape[1:])] = array
        return batch


def _array(cell: pa.Scalar, column: Column) -> Any:
    if not column.shape:
        return cell.as_py()
    flat = cell.values.to_numpy(zero_copy_only=False)
    return flat.reshape([-1 if size is None else size for size in column.shape])
