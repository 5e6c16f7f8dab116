"""Writes rows to a table, a chunk at a time, in the format that the file's suffix names."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter

from plait.errors import InputError
from plait.pipelines.data.readers.formats import FORMATS, suffix_of
from plait.pipelines.data.spreadsheets import without_formula
from plait.pipelines.files import flush, partial_beside

Chunks: TypeAlias = Iterable[list[dict[str, Any]]]
Types: TypeAlias = Mapping[str, pa.DataType | None]
"""Each column's. None is for values of several types, which a typed file holds as text."""

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
_JSON: TypeAdapter[Any] = TypeAdapter(Any, config=ConfigDict(ser_json_bytes="base64"))
_ROW_GROUP_BYTES = 32 << 20


def format_for(path: Path) -> str:
    format, last = FORMATS.get(suffix_of(path)), path.suffix.lower()
    compressible = format in ("csv", "tsv", "json")
    if not (format in ("parquet", "arrow") or compressible):
        hint = "end it in .csv, .tsv, .jsonl, .json, .parquet or .arrow"
        raise InputError("its name tells no format of a table", place=str(path), hint=hint)
    if last not in FORMATS and not (compressible and last in _COMPRESSIONS):
        hint = "CSV, TSV and JSON can be written as .gz, .bz2 or .zst"
        raise InputError(f"cannot be written as {last}", place=str(path), hint=hint)
    return str(format)


def write_table(path: Path, types: Types, chunks: Chunks, note: Callable[[str], None]) -> None:
    """The file appears whole or not at all."""
    format, partial = format_for(path), partial_beside(path)
    try:
        with pa.output_stream(partial, _COMPRESSIONS.get(path.suffix.lower())) as sink:
            if format in ("parquet", "arrow"):
                _write_typed(sink, format, types, chunks)
            elif format == "json":
                _write_json(sink, chunks, as_array=suffix_of(path) == ".json")
            elif marked := _write_delimited(sink, "," if format == "csv" else "\t", types, chunks):
                note(
                    f"{marked:,} cell(s) begin as a formula does, and were given an apostrophe in "
                    "front; .jsonl and .parquet keep them as they are"
                )
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def type_of(values: list[Any]) -> pa.DataType | None:
    try:
        return pa.array(values).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None


def common_type(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    if first is None or second is None:
        return None
    schemas = [pa.schema({"column": each}) for each in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _write_delimited(sink: pa.NativeFile, delimiter: str, types: Types, chunks: Chunks) -> int:
    """Gives how many cells were marked as text."""
    marked = 0

    def write(rows: list[list[str]]) -> None:
        nonlocal marked
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        for row in rows:
            writer.writerow(safe := [without_formula(cell) for cell in row])
            marked += sum(a != b for a, b in zip(row, safe, strict=True))
        sink.write(text.getvalue().encode(errors="backslashreplace"))

    write([list(types)])
    for chunk in chunks:
        write([[_as_text(row.get(name)) or "" for name in types] for row in chunk])
    return marked


def _write_json(sink: pa.NativeFile, chunks: Chunks, *, as_array: bool) -> None:
    start, between, end = ("[\n", ",\n", "\n]\n") if as_array else ("", "\n", "\n")
    for number, chunk in enumerate(chunks):
        lines = (json.dumps(_plain(row), ensure_ascii=False) for row in chunk)
        # Half of a UTF-16 pair becomes the escape that it was read from.
        text = (between if number else start) + between.join(lines)
        sink.write(text.encode(errors="backslashreplace"))
    sink.write(end.encode())


def _write_typed(sink: pa.NativeFile, format: str, types: Types, chunks: Chunks) -> None:
    import pyarrow.parquet as pq

    schema = pa.schema(
        {n: pa.large_string() if kind is None else kind for n, kind in types.items()}
    )
    mixed = [name for name, kind in types.items() if kind is None]
    held: list[pa.RecordBatch] = []
    try:
        with (pq.ParquetWriter if format == "parquet" else pa.ipc.new_file)(sink, schema) as writer:
            for chunk in chunks:
                rows = [row | {name: _as_text(row.get(name)) for name in mixed} for row in chunk]
                held.append(pa.RecordBatch.from_pylist(rows, schema))
                if sum(batch.nbytes for batch in held) >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(held).unify_dictionaries())
                    held.clear()
            if held:
                writer.write_table(pa.Table.from_batches(held).unify_dictionaries())
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        hint = "write .jsonl, whose values need no one type"
        raise InputError(f"the rows cannot be written as {format}: {error}", hint=hint) from error


def _plain(value: Any) -> Any:
    """As JSON can hold it: dates as text, bytes in base 64, and NaN as null."""
    return _JSON.dump_python(value, mode="json")


def _as_text(cell: Any) -> str | None:
    plain = cell if isinstance(cell, str) else _plain(cell)
    return plain if isinstance(plain, str | None) else json.dumps(plain, ensure_ascii=False)
