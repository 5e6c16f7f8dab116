"""Parquet and Arrow files, whose columns have types of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

import pyarrow as pa

from plait.errors import InputError
from plait.pipelines.data.readers.batch import Batch
from plait.pipelines.data.readers.remote import DataFile
from plait.pipelines.data.readers.rows import Reading, Span, every_column, pick

ROWS_AT_A_TIME = 256


def read_parquet(file: DataFile, reading: Reading) -> Iterator[Batch]:
    import pyarrow.parquet as pq

    with _opened(file, "Parquet") as raw:
        table = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        chosen = names_chosen(reading, table.schema_arrow.names, str(file))
        columns = sorted(set(chosen.values()))
        groups = reading.span and list(range(reading.span.start, reading.span.end))
        chunks = table.iter_batches(ROWS_AT_A_TIME, groups, columns, use_threads=False)
        yield from numbered(chunks, replace(reading, wanted=chosen), str(file))


def parquet_spans(file: DataFile, size: int) -> list[Span]:
    """Runs of row groups that each hold about `size` bytes."""
    import pyarrow.parquet as pq

    spans: list[Span] = []
    room, first = 0, 1
    with _opened(file, "Parquet") as raw:
        metadata = pq.read_metadata(raw)
    for index, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
        if room <= 0:
            spans.append(Span(index, index, first))
            room = size
        spans[-1] = spans[-1]._replace(end=index + 1)
        room, first = room - group.total_byte_size, first + group.num_rows
    return spans


def read_arrow(file: DataFile, reading: Reading) -> Iterator[Batch]:
    """Arrow's file format, also known as Feather, or its stream format, which `datasets` writes."""
    with _opened(file, "Arrow") as raw:
        is_stream = raw.read(6) != b"ARROW1"
        raw.seek(0)
        table = pa.ipc.open_stream(raw) if is_stream else pa.ipc.open_file(raw)
        chunks = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from numbered(chunks, reading, str(file))


def names_chosen(reading: Reading, names: list[str], place: str) -> dict[str, str]:
    chosen = every_column(names, place) if reading.verbatim else pick(reading.wanted, names, place)
    return {name: names[index] for name, index in chosen.items()}


def numbered(chunks: Iterable[pa.RecordBatch], reading: Reading, place: str) -> Iterator[Batch]:
    """The wanted columns of a table's chunks, with its rows counted from 1."""
    first = reading.span.first if reading.span else 1
    for chunk in chunks:
        chosen = names_chosen(reading, chunk.schema.names, place)
        columns = chunk.select(list(chosen.values())).rename_columns(list(chosen))
        columns.validate(full=True)  # A damaged file's offsets would be followed anywhere.
        batch = Batch(columns, f"{place}, row ", range(first, first + len(columns)))
        yield from (batch[n : n + ROWS_AT_A_TIME] for n in range(0, len(batch), ROWS_AT_A_TIME))
        first += len(batch)


@contextmanager
def _opened(file: DataFile, format: str) -> Iterator[IO[bytes]]:
    try:
        with file.open("rb") as raw:
            yield raw
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot be read as {format}: {error}", place=str(file)) from error
