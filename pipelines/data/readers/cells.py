"""What type each column of a table has, and each cell's value in that type."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import InputError, located
from plait.pipelines.data.conversations import stored_conversation
from plait.pipelines.data.readers.batch import Batch
from plait.pipelines.data.readers.lists import Several, items_of
from plait.pipelines.data.readers.rows import Row
from plait.pipelines.data.readers.text import ROW_LIMIT, row_too_long
from plait.pipelines.data.task import Task
from plait.pipelines.data.types import Column

STRING, MESSAGES, LABEL = Column(dtype="string"), Column(dtype="messages"), Column(dtype="int64")

_ARROW_TEXT = (pa.string(), pa.large_string())
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_NUMBER_LIKE = re.compile(r"\W{0,2}[0-9][0-9\W]*|\[[\W0-9e]*")
_SCALARS = {bool: "bool", int: "int64", float: "float32"}
_WIDENING = list(_SCALARS.values())
_EXACT = 2**24  # Above this, float32 lacks some whole numbers.
_DIGITS = 6  # It keeps any decimal of this many.

Shape = tuple[int | None, ...]


class SchemaInference:
    """Learns the columns' types from rows, then converts rows to match."""

    def __init__(
        self, named: Collection[str], declared: Mapping[str, Column], decimal: str
    ) -> None:
        """`named` are the columns that the manifest asks for, which are held to a single type."""
        roles = {"text": STRING, "prompt": STRING, "response": STRING, "messages": MESSAGES}
        self._fixed = {**{name: roles[name] for name in named if name in roles}, **declared}
        self._named, self._decimal = named, decimal
        self._found: dict[str, tuple[str, Shape]] = {}
        self._first: Row | None = None
        self.labelled = "label" in named and declared.get("label") != Task.INDEX
        self.class_list = next((n for n, c in declared.items() if c.lists_classes), None)
        """The column of tags or labels, if there is one."""
        self._precise: set[str] = set()
        """The columns with a number that float32 would change."""
        self.empty: dict[str, tuple[int, str]] = {}
        """How many cells of a column are empty, and the first one's place."""

    def see(self, row: Row) -> None:
        self._first = self._first or row
        if row.cells.keys() != self._first.cells.keys():
            odd = min(row.cells.keys() ^ self._first.cells.keys())
            raise InputError(
                f"the column {odd!r} is in some rows and not in others",
                place=row.place,
                hint="name the columns that you need, with data.text or data.fields",
            )
        for name, cell in row.cells.items():
            if name == "label" and self.labelled:
                continue
            if name in self._fixed:
                self._convert(row, name, self._fixed[name])
            elif name == "text" and not self._named and isinstance(cell, str):
                self._found[name] = ("string", ())
            elif self._found.get(name) != ("string", ()) or name in self._named:
                self._infer(row, name)

    def typed(self, row: Row) -> dict[str, Any]:
        """The cells whose types are declared, in those types. A class is left as it is written."""
        declared = self._fixed.keys() & row.cells.keys() - ({"label"} if self.labelled else set())
        return {**row.cells, **{n: self._convert(row, n, self._fixed[n]) for n in declared}}

    def columns(self) -> dict[str, Column]:
        found = {}
        for name, (dtype, shape) in self._found.items():
            wide = dtype == "float32" and name in self._precise
            found[name] = Column(dtype="float64" if wide else dtype, shape=shape)
        known = {**found, **self._fixed, **({"label": LABEL} if self.labelled else {})}
        return {name: known[name] for name in (self._first.cells if self._first else ())}

    def values(self, row: Row, columns: Mapping[str, Column]) -> dict[str, Any]:
        """The row's cells, but for its label, in the types of `columns`."""
        values = {
            name: self._convert(row, name, column)
            for name, column in columns.items()
            if not (name == "label" and self.labelled)
        }
        for name in self._fixed:
            value = values.get(name)
            if (isinstance(value, str) and not value) or (isinstance(value, list) and "" in value):
                self.count_empty(name, 1, row.place)
        return values

    @property
    def only_text(self) -> bool:
        """Whether every column is declared to be text, so that no later row can change a type."""
        return {self._fixed.get(name) for name in self.columns()} == {STRING}

    def is_plain_text(self, batch: Batch) -> bool:
        """Whether the batch is `only_text` that needs no converting. If so, it has been seen."""
        import pyarrow.compute as pc

        columns = dict(zip(batch.columns.schema.names, batch.columns.columns, strict=True))
        plain = all(
            array.type in _ARROW_TEXT and not array.null_count for array in columns.values()
        )
        if not plain or columns.keys() != self.columns().keys():
            return False
        lengths = np.array([np.from_dlpack(pc.utf8_length(array)) for array in columns.values()])
        if lengths.max(initial=0) > ROW_LIMIT:
            return False
        for name, empty in zip(columns, lengths == 0, strict=True):
            if empty.any():
                self.count_empty(name, int(empty.sum()), batch.place(int(empty.argmax())))
        return True

    def warnings(self) -> Iterator[str]:
        """What is allowed, but more often a mistake."""
        for name, (count, place) in self.empty.items():
            yield f"{name} is empty in {count:,} row(s), from {place}"

    def count_empty(self, name: str, more: int, place: str) -> None:
        count, first = self.empty.get(name, (0, place))
        self.empty[name] = count + more, first

    def _infer(self, row: Row, name: str) -> None:
        cell = row.cells[name] if row.typed else self._parse(row.cells[name])
        if type(cell) is int and not -(2**63) <= cell < 2**63:
            if name in self._named:
                raise wrong_cell(row, name, "within the range of int64", _declare(name))
            cell = None
        self._found[name] = dtype, _ = self._widen(row, name, _type_of(cell))
        if dtype != "string" and name not in self._precise and not _suits_float32(cell):
            self._precise.add(name)

    def _widen(self, row: Row, name: str, new: tuple[str, Shape]) -> tuple[str, Shape]:
        old, cell = self._found.get(name, new), row.cells[name]
        (old_type, old_shape), (new_type, new_shape) = old, new
        if new == old and new_type != "string":
            return old
        if "string" not in (old_type, new_type):
            dtype = np.promote_types(old_type, new_type).name
            if old_type in _WIDENING and new_type in _WIDENING:
                dtype = max(old_type, new_type, key=_WIDENING.index)
            if old_shape == new_shape:
                return dtype, old_shape
            if old_shape and new_shape:
                empty = new_shape == (0,) or old_shape == (0,)
                if empty or old_shape[1:] == new_shape[1:]:
                    return dtype, (None, *max(old_shape[1:], new_shape[1:], key=len))
        malformed = isinstance(cell, list) or (not row.typed and _NUMBER_LIKE.fullmatch(cell))
        if name in self._named and (new != old or (malformed and name not in self._found)):
            if old_type == "string" != new_type:
                like = f"{_describe(*new)}, as at {row.place}"
                raise wrong_cell(self._first or row, name, like, _declare(name))
            raise wrong_cell(
                row, name, _describe(*old) if new != old else "a number", _declare(name)
            )
        return "string", ()

    def _parse(self, text: str) -> Any:
        if (text := text.strip()).startswith("["):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                return None
        if self._decimal == ",":
            text = "" if "." in text else text.replace(",", ".")
        if _INTEGER.fullmatch(text):
            return int(text)
        if REAL.fullmatch(text):
            return float(text)
        return {"true": True, "false": False}.get(text.lower())

    def _convert(self, row: Row, name: str, column: Column) -> Any:
        cell = row.cells[name]
        if column.dtype == "messages":
            return text_of(row, name, stored_conversation(row, name))
        if column.is_list:
            with located(row.place):
                items = items_of(cell, column.dtype)
            if items is None:
                raise wrong_cell(row, name, f"a list of {column.dtype}")
            return [text_of(row, name, item) for item in items]
        if isinstance(cell, Several):
            if (parts := items_of(cell, "texts")) is None:
                raise wrong_cell(row, name, "text in each of its columns")
            cell = "\n".join(filter(None, parts))
        if column.dtype == "string":
            if not isinstance(cell, str) and name in self._fixed and type(cell) is not int:
                raise wrong_cell(row, name, "text")
            return text_of(row, name, cell if isinstance(cell, str) else _as_json(cell))
        cell = self._parse(cell) if isinstance(cell, str) else cell
        if type(cell) is int and abs(cell) > 2**53 and column.dtype.startswith("float"):
            if name not in self._fixed and float(cell) != cell:
                expected = "a number that float64 keeps, since the column has fractions too"
                raise wrong_cell(row, name, expected, _declare(name))
            cell = float(cell)
        kind = "float32" if column.dtype == "float64" else column.dtype
        if _SCALARS.get(type(cell)) == kind and not column.shape and abs(cell) <= _EXACT:
            return cell  # Most cells: spare them NumPy's overhead.
        return self._array(row, name, column, _numbers(cell))

    def _array(self, row: Row, name: str, column: Column, array: np.ndarray | None) -> Any:
        expected = _describe(column.dtype, column.shape)
        if array is not None and column.ragged and array.shape == (0,):
            array = array.reshape(0, *(size or 0 for size in column.shape[1:]))
        if array is None or len(array.shape) != len(column.shape):
            raise wrong_cell(row, name, expected)
        if any(size not in (None, n) for size, n in zip(column.shape, array.shape, strict=True)):
            raise wrong_cell(row, name, expected)
        with np.errstate(all="ignore"):
            value = array.astype(column.dtype)
        if not (np.isfinite(value) if value.dtype.kind == "f" else value == array).all():
            raise wrong_cell(row, name, f"finite, and within the range of {column.dtype}")
        return value if column.shape else value.item()


def _type_of(cell: Any) -> tuple[str, Shape]:
    if type(cell) in _SCALARS:
        return _SCALARS[type(cell)], ()
    if (array := _numbers(cell)) is None:
        return "string", ()
    if isinstance(cell, np.ndarray | np.generic) and array.dtype != np.float64:
        return array.dtype.name, array.shape
    if array.dtype == bool or not array.size:  # An empty list gives way to any other type.
        return "bool", array.shape
    return "int64" if array.dtype.kind in "iu" else "float32", array.shape


def _suits_float32(cell: Any) -> bool:
    if type(cell) in _SCALARS and (cell == 0 or 1e-30 < abs(cell) <= _EXACT):
        return bool(cell in (float(f"{cell:.{_DIGITS}g}"), float(np.float32(cell))))  # Most cells.
    return bool(fits_float32(np.atleast_1d(cell)).all())


def fits_float32(values: np.ndarray) -> np.ndarray:
    """Where float32 has a number exactly, or else to every digit that it was written with."""
    sizes = np.abs(values.astype(np.float64))
    with np.errstate(all="ignore"):
        exact = sizes.astype(np.float32) == sizes
        digits = sizes * 10.0 ** (_DIGITS - 1 - np.floor(np.log10(sizes)))
        short = np.abs(digits - digits.round()) < 1e-8
    return exact | (short & (np.finfo(np.float32).tiny <= sizes) & (sizes <= _EXACT))


def _numbers(cell: Any) -> np.ndarray | None:
    try:
        array = np.asarray(cell)
    except ValueError:  # Lists of unequal lengths.
        return None
    return array if array.dtype.kind in "biuf" else None


def text_of(row: Row, name: str, text: str) -> str:
    if len(text) > ROW_LIMIT:
        raise row_too_long(row.place)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise wrong_cell(row, name, "whole characters, but has half of a UTF-16 pair")
    return text


def _as_json(cell: Any) -> str:
    return "" if cell is None else json.dumps(cell, ensure_ascii=False, default=str)


def _describe(dtype: str, shape: Shape) -> str:
    if dtype == "string":
        return "text"
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    return f"numbers of shape [{sizes}]" if shape else "a number"


def _declare(name: str) -> str:
    return (
        f"write numbers plainly (data.decimal=',' reads 1,5), or keep the column as text with "
        f"+data.columns.{name}.dtype=string"
    )


def wrong_cell(row: Row, name: str, expected: str, hint: str = "") -> InputError:
    cell = row.cells[name]
    found = "is empty" if cell is None or (isinstance(cell, str) and not cell) else None
    found = found or f"holds {reprlib.repr(cell)}"
    return InputError(f"{name} {found}; it should be {expected}", place=row.place, hint=hint)
