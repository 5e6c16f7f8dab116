"""JSON objects as rows: one after another, in an array, or in an array under one key.

Arrow parses JSON Lines whose text is all that is wanted. It gives each column one type, which would
change a label of `1` beside `1.5`, a 19-digit id or a conversation, so `json` parses the rest.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from plait.errors import InputError
from plait.pipelines.data.readers.batch import Batch, batched
from plait.pipelines.data.readers.remote import DataFile
from plait.pipelines.data.readers.rows import ROLES, Reading, chosen_cells, fold
from plait.pipelines.data.readers.text import ROW_LIMIT, read_text, row_too_long

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_WRAPPER_LIMIT = 250_000_000
"""The most characters in an object that holds all the rows, which is parsed in one piece."""


def read_json(file: DataFile, reading: Reading) -> Iterator[Batch]:
    blocks = read_text(file, reading.dialect.encoding, reading.span)
    line = reading.span.first if reading.span else 1
    key = reading.wanted.get("text") if len(reading.wanted) == 1 and not reading.verbatim else None
    for block in blocks:
        if isinstance(key, str) and (texts := _texts(block, key)) is not None:
            for columns in texts.to_batches():
                yield Batch(columns, f"{file}:", range(line, line + len(columns)))
                line += len(columns)
            continue
        objects = _Objects(file, block, blocks, line)
        rows, origin = iter(objects), f"{file}:"
        if line == 1 and (inner := objects.under_one_key(reading)) is not None:
            rows, origin = enumerate(inner, 1), f"{file}, row "
        kept = rows if reading.verbatim else chosen_cells(rows, reading.wanted, origin)
        yield from batched(kept, origin, typed=True)
        line = objects.line


def _texts(block: str, key: str) -> pa.Table | None:
    """The text of each line of a block, if each line is an object that has one."""
    if not block.startswith("{") or len(block) > ROW_LIMIT:
        return None
    data, schema = block.encode(), pa.schema({key: pa.large_string()})
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data)),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid:
        return None
    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    whole = len(table) == lines and not table[key].null_count
    return table.rename_columns(["text"]) if whole else None


class _Objects:
    """The objects in a block, each with its line, and in any blocks that they run on into."""

    def __init__(self, file: DataFile, block: str, blocks: Iterator[str], line: int) -> None:
        self._file, self._text, self._blocks, self.line = file, block, blocks, line
        self._at = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        in_array = False
        while (mark := self._next_mark()) or in_array:
            if mark == ("]" if in_array else "["):
                in_array, self._at = not in_array, self._at + 1
            elif mark == "{":
                record, end = self._decode(ROW_LIMIT)
                yield self.line, record
                self._move_to(end)
            elif mark:
                found = self._text[self._at : self._at + 30].partition("\n")[0]
                hint = 'each row is a JSON object, such as {"text": "..."}'
                raise InputError(f"expected a row, found {found!r}", place=self._place, hint=hint)
            elif not self._read_on():
                raise InputError("not valid JSON: the array never ends", place=self._place)

    def under_one_key(self, reading: Reading) -> list[dict[str, Any]] | None:
        """The rows, if the file is one object with none of the columns, and one list of objects."""
        if self._next_mark() != "{":
            return None
        record, end = self._decode(_WRAPPER_LIMIT)
        lists = {
            key: value
            for key, value in record.items()
            if isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
        }
        names = {fold(str(name)) for name in reading.wanted.values()} or set(ROLES)
        if not lists or names & set(map(fold, record)):
            return None
        if self._text[end:].strip() or (self._read_on() and self._text[end:].strip()):
            return None
        if len(lists) > 1:
            raise InputError(
                f"there are rows under several keys: {', '.join(map(repr, lists))}",
                place=str(self._file),
                hint="save each list as a file of its own",
            )
        return next(iter(lists.values()))

    @property
    def _place(self) -> str:
        return f"{self._file}:{self.line}"

    def _next_mark(self) -> str:
        gap = _BETWEEN_ROWS.match(self._text, self._at)
        assert gap is not None
        self._move_to(gap.end())
        if self._at > len(self._text) // 2:
            self._text, self._at = self._text[self._at :], 0
        return self._text[self._at : self._at + 1]

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_on(self, blocks: int = 1) -> bool:
        more = "".join(islice(self._blocks, blocks))
        self._text += more
        return bool(more)

    def _decode(self, limit: int) -> tuple[dict[str, Any], int]:
        blocks = 1
        while True:
            try:
                record, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The end of a block cuts a string, or a token no longer than an escaped pair.
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= 12
                if cut and len(self._text) - self._at > limit:
                    raise row_too_long(self._place) from error
                if cut and self._read_on(blocks):
                    blocks *= 2
                    continue
                self._move_to(error.pos)
                cause = f"not valid JSON: {error.msg.removesuffix(' at')}"
                raise InputError(cause, place=self._place) from error
            except RecursionError as error:
                raise InputError("the row is nested too deeply", place=self._place) from error
            except ValueError as error:
                raise InputError(str(error), place=self._place) from error
            if end - self._at > limit:
                raise row_too_long(self._place)
            return record, end


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} appears twice")
    return record
