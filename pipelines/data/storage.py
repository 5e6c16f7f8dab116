"""The files of a data set artifact.

A split of rows is `<split>.arrow`, in chunks small enough to hold, with arrays stored flat. A
document's split is `<split>.txt`, and once encoded `<split>.npy`. Chunks that hold only text are
compressed; those that batches are made of are not, so that they can be memory-mapped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.types import Column, Dataset, with_masks

CHUNK_ROWS = 4096
CHUNK_BYTES = 1 << 20


def rows_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.arrow"


def text_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.txt"


def stream_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.npy"


def source_folder(mixture: Path, name: str) -> Path:
    return mixture / "sources" / name


def sources_of(data: Artifact[Dataset], split: str) -> dict[str, Artifact[Dataset]]:
    """Those of a mixture that have this split. Any other data set is one source, with no name."""
    named = {n: Artifact(source_folder(data.path, n), t) for n, t in data.type.sources.items()}
    return {n: each for n, each in (named or {"": data}).items() if split in each.type.splits}


def _arrow_type(column: Column) -> pa.DataType:
    if column.is_list:
        return pa.large_list(pa.large_string())
    if not column.numeric:  # Messages are kept as JSON, since templates read any of their keys.
        return pa.large_string()
    element = pa.from_numpy_dtype(np.dtype(column.dtype))
    return pa.large_list(element) if column.shape else element


def schema_of(columns: Mapping[str, Column]) -> pa.Schema:
    return pa.schema({name: _arrow_type(column) for name, column in columns.items()})


def to_batch(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    flat = [
        {k: v.reshape(-1) if isinstance(v, np.ndarray) else v for k, v in row.items()}
        for row in rows
    ]
    return pa.RecordBatch.from_pylist(flat, schema=schema)


def is_list_of_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_large_list(type) and pa.types.is_large_string(type.value_type))


def joined(lists: pa.Array) -> pa.Array:
    """Each list of strings as one string, with a character between them that none may hold."""
    import pyarrow.compute as pc

    return pc.binary_join(lists, pa.scalar("\0", pa.large_string()))


def _size(cell: Any) -> int:
    cell = "\0".join(cell) if isinstance(cell, list) and all(type(c) is str for c in cell) else cell
    return len(cell) if isinstance(cell, str) else getattr(cell, "nbytes", 8)


def _sizes(column: pa.Array) -> np.ndarray:
    """Each cell's, as `RowWriter.add` counts them."""
    import pyarrow.compute as pc

    column = joined(column) if is_list_of_text(column.type) else column
    if pa.types.is_large_string(column.type):
        return np.from_dlpack(pc.utf8_length(column))
    if pa.types.is_large_list(column.type):
        return np.diff(np.from_dlpack(column.offsets)) * column.type.value_type.bit_width // 8
    return np.full(len(column), 8)


class RowWriter:
    """Takes rows singly or in batches, and holds no more than a chunk of them.

    Chunks end at the same rows either way, so equal rows make equal files.
    """

    def __init__(self, file: pa.RecordBatchFileWriter, schema: pa.Schema) -> None:
        self._file, self._schema = file, schema
        self._batches: list[pa.RecordBatch] = []
        self._rows: list[Mapping[str, Any]] = []
        self._written = self._bytes = self.count = 0

    def add(self, row: Mapping[str, Any]) -> None:
        """Add a row of strings, numbers and NumPy arrays that have their columns' types."""
        self._rows.append(row)
        self._count(1, sum(map(_size, row.values())))

    def add_batch(self, batch: pa.RecordBatch) -> None:
        self._gather_rows()
        batch = batch.select(self._schema.names).cast(self._schema)
        lengths = np.sum([_sizes(column) for column in batch.columns], axis=0)
        while len(batch):
            totals = lengths[: CHUNK_ROWS - (self.count - self._written)].cumsum()
            rows = min(len(totals), int(totals.searchsorted(CHUNK_BYTES - self._bytes)) + 1)
            self._batches.append(batch[:rows])
            self._count(rows, int(totals[rows - 1]))
            batch, lengths = batch[rows:], lengths[rows:]

    def flush(self) -> None:
        self._gather_rows()
        if self._batches:
            self._file.write_batch(pa.concat_batches(self._batches))
        self._batches, self._written, self._bytes = [], self.count, 0

    def _count(self, rows: int, size: int) -> None:
        self.count += rows
        self._bytes += size
        if self.count - self._written >= CHUNK_ROWS or self._bytes >= CHUNK_BYTES:
            self.flush()

    def _gather_rows(self) -> None:
        if self._rows:
            self._batches.append(to_batch(self._rows, self._schema))
            self._rows = []


@contextmanager
def write_batches(
    path: Path, schema: pa.Schema, compression: str | None = None
) -> Iterator[pa.RecordBatchFileWriter]:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, schema, options=options) as file:
        yield file


@contextmanager
def write_rows(
    path: Path, columns: Mapping[str, Column], compression: str | None = None
) -> Iterator[RowWriter]:
    with write_batches(path, schema := schema_of(columns), compression) as file:
        writer = RowWriter(file, schema)
        yield writer
        writer.flush()


def write_arrays(
    folder: Path,
    splits: Mapping[str, Mapping[str, np.ndarray | Sequence[np.ndarray]]],
    labels: Sequence[str] | None = None,
) -> Dataset:
    """Store arrays as a data set, for a step that makes its own.

    A column is one array whose first axis counts rows or, if it is ragged, a list of arrays.
    """
    stored = {
        name: Column(dtype=values.dtype.name, shape=values.shape[1:])
        if isinstance(values, np.ndarray)
        else Column(dtype=values[0].dtype.name, shape=(None, *values[0].shape[1:]))
        for name, values in next(iter(splits.values())).items()
    }
    sizes: dict[str, int | None] = {}
    for split, arrays in splits.items():
        with write_rows(rows_file(folder, split), stored) as writer:
            for values in zip(*arrays.values(), strict=True):
                writer.add(dict(zip(arrays, values, strict=True)))
        sizes[split] = writer.count
    columns, masks = with_masks(stored)
    names = None if labels is None else tuple(labels)
    return Dataset(splits=sizes, columns=columns, masks=masks, labelled=bool(names), labels=names)


def open_rows(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


@contextmanager
def open_chunks(path: Path) -> Iterator[pa.RecordBatchFileReader]:
    # Read rather than mapped: pages of a map stay resident, so one pass would hold the whole file.
    with pa.OSFile(str(path)) as file:
        yield pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with open_chunks(path) as chunks:
        yield from map(chunks.get_batch, range(chunks.num_record_batches))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    return (row for batch in read_batches(path) for row in batch.to_pylist())


def read_column(path: Path, name: str) -> Iterator[np.ndarray]:
    """A numeric column's values, flat, a chunk at a time."""
    for batch in read_batches(path):
        column = batch.column(name)
        values = column.flatten() if pa.types.is_large_list(column.type) else column
        yield values.to_numpy(zero_copy_only=False)


def classes_in(*paths: Path) -> np.ndarray:
    return np.concatenate([chunk for path in paths for chunk in read_column(path, "label")])


def copy_rows(sources: Sequence[Path], target: Path, kept: np.ndarray) -> None:
    """Write those of the files' rows for which `kept` is true, in their order."""
    with open_chunks(sources[0]) as chunks:
        schema = chunks.schema
    start, is_text = 0, all(map(pa.types.is_large_string, schema.types))
    with write_batches(target, schema, "zstd" if is_text else None) as file:
        for batch in (batch for source in sources for batch in read_batches(source)):
            if (mask := kept[start : start + batch.num_rows]).any():
                bits = [None, pa.py_buffer(np.packbits(mask, bitorder="little"))]
                file.write_batch(batch.filter(pa.Array.from_buffers(pa.bool_(), len(mask), bits)))
            start += batch.num_rows


def write_stream(path: Path, pieces: Iterator[np.ndarray], vocab: int) -> int:
    """Join pieces of a token stream into one `.npy` file, and give its length."""
    dtype = np.dtype("<u2" if vocab <= 1 << 16 else "<u4")
    header = {"descr": dtype.str, "fortran_order": False, "shape": (0,)}
    length = 0
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(piece.astype(dtype).tobytes())
            length += len(piece)
        # NumPy pads the header so that the length can grow in place.
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {**header, "shape": (length,)})
    return length
