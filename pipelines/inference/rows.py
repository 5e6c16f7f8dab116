"""From rows as users have them to a prediction for each: which columns, and how they are read."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from plait.errors import InputError, located, suggest
from plait.pipelines.data.conversations import question
from plait.pipelines.data.media.decoding import column_of, decoded
from plait.pipelines.data.readers.cells import SchemaInference
from plait.pipelines.data.readers.lists import Several, spread, together
from plait.pipelines.data.readers.rows import Row, Selector, Selectors, from_records
from plait.pipelines.data.task import Cells, Task
from plait.pipelines.data.types import TEXT, Column, Media
from plait.pipelines.inference.prediction import FIRST_ROW, Predictor

PREDICTION, FILE_NAME = "prediction", "file_name"

Wanted: TypeAlias = Mapping[str, Selector]
"""The column of each role, or of each part of one, as `spread` gives them."""
Columns: TypeAlias = Selector | Sequence[Selector] | Mapping[str, Selector | Sequence[Selector]]
T = TypeVar("T")

_NOT_IN_PNG = ("CMYK", "YCbCr", "LAB", "I", "F")
_PROMPTS: tuple[Wanted, ...] = (
    {"prompt": "prompt"},
    {"prompt": "instruction"},
    {"messages": "messages"},
    {"prompt": "text"},
)


def usual_columns(predictor: Predictor, read_before: Sequence[Cells]) -> list[Wanted]:
    """Where to look for what the model is given, in order. `read_before` is by its own run."""
    own: list[Wanted] = [{role: role for role in predictor.given}]
    if predictor.takes_prompts:
        own = [*_PROMPTS]
    elif media := predictor.model.media:
        own.append({**own[0], media.column: FILE_NAME})
    elif predictor.task.reads_text and len(own[0]) == 1:
        own.append(dict.fromkeys(own[0], TEXT))
    before: list[Wanted] = []
    for keys in read_before:
        if predictor.takes_prompts and TEXT in keys:
            keys = {"prompt": keys[TEXT]}
        before += (_spread({r: keys[r] for r in roles}) for roles in own if roles.keys() <= {*keys})
    # A number fits any table, so it is tried only where no name does.
    numbered = [each for each in before if int in map(type, each.values())]
    return [*(each for each in before if each not in numbered), *own, *numbered]


def named_columns(predictor: Predictor, columns: Columns) -> Wanted:
    """From the columns of some roles by name, or of all in order. A role may have several."""
    roles = list(predictor.given)
    if not isinstance(columns, Mapping):
        listed = [columns] if isinstance(columns, str | int) else columns
        if len(roles) not in (1, len(listed)):
            raise InputError(f"the model takes {len(roles)} columns: {', '.join(roles)}")
        columns = dict(zip(roles, listed if len(roles) > 1 else [listed], strict=True))
    known = [*roles, "prompt", "messages"] if predictor.takes_prompts else roles
    for role in (role for role in columns if role not in known):
        raise InputError(f"the model is given no {role!r}", hint=suggest(role, known))
    if predictor.takes_prompts:
        role, column = next(iter(columns.items()))
        return _spread({role if role == "messages" else "prompt": column})
    return _spread({role: columns.get(role, role) for role in roles})


def _spread(roles: Cells) -> Wanted:
    def selectors(given: Any) -> Selectors:
        if isinstance(given, str | int):
            return given
        return given[0] if len(given) == 1 else tuple(given)

    return spread({role: selectors(given) for role, given in roles.items()})


@dataclass(frozen=True)
class RowPredictor:
    """Predicts for rows that have their columns in one place."""

    predictor: Predictor
    wanted: Wanted
    options: Cells = field(default_factory=dict)
    outputs: Sequence[str] = ()
    """The columns to give; by default all."""
    prefix: str = ""
    decimal: str = "."

    def __post_init__(self) -> None:
        known = self.predictor.option_types
        for name in (name for name in self.options if name not in known):
            hint = suggest(name, known) if known else "it has none"
            raise InputError(f"the model has no option {name!r}", hint=hint)

    def __call__(self, rows: Sequence[Row], folder: Path, first: int = 0) -> list[dict[str, Any]]:
        """Each row's new columns. File names start from `folder`, and `first` rows went before."""
        options = {**self._options, **({FIRST_ROW: first} if self.predictor.takes_prompts else {})}
        found = _at_fault(rows, lambda part: self.predictor(self._inputs(part, folder), options))
        names = self._names(list(found))
        self._refuse_clash(rows, names.values())
        columns = ([_plain(cell) for cell in found[name]] for name in names)
        return [dict(zip(names.values(), row, strict=True)) for row in zip(*columns, strict=True)]

    def check(self, rows: Sequence[Row], folder: Path) -> None:
        """Refuse what can be refused without decoding a file or running the model."""
        self._refuse_clash(rows, self.declared())
        if media := self.predictor.model.media:
            for row in self._chosen(rows):
                with located(row.place):
                    _file_or_array(row.cells.get(media.column), folder)
        else:
            _at_fault(
                rows, lambda part: self.predictor.check(self._inputs(part, folder), self._options)
            )

    def declared(self) -> dict[str, Any]:
        """The new columns and their Python types, if the task says them beforehand."""
        predicts = self.predictor.task.predicts
        names = self._names(list(predicts)) if predicts else {}
        return {column: predicts[name] for name, column in names.items()}

    def _names(self, predicted: Sequence[str]) -> dict[str, str]:
        """The column for each thing that is predicted and wanted. The first is the prediction."""
        main = PREDICTION if PREDICTION in predicted else predicted[0]
        names = {name: PREDICTION if name == main else name for name in predicted}
        for name in (name for name in self.outputs if name not in names.values()):
            hint = f"it gives: {', '.join(names.values())}"
            raise InputError(f"the model gives no {name!r}", hint=hint)
        kept = self.outputs or names.values()
        return {name: self.prefix + column for name, column in names.items() if column in kept}

    @property
    def _options(self) -> Cells:
        return {"chat": True, **self.options} if "messages" in self.wanted else self.options

    def _refuse_clash(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        for row, name in ((row, name) for row in rows for name in columns if name in row.cells):
            raise InputError(
                f"has a column {name!r} already",
                place=row.place,
                hint="give the new columns a prefix, such as --prefix new_",
            )

    def _chosen(self, rows: Sequence[Row]) -> list[Row]:
        chosen = from_records(((row.place, row.cells) for row in rows), self.wanted)
        pairs = zip(rows, chosen, strict=True)
        return [together(own._replace(typed=row.typed), self.wanted) for row, own in pairs]

    def _inputs(self, rows: Sequence[Row], folder: Path) -> dict[str, list[Any]]:
        given, media, rows = self.predictor.given, self.predictor.model.media, self._chosen(rows)
        if self.predictor.takes_prompts:
            return {next(iter(given)): [self._prompt(row) for row in rows]}
        columns = {n: column for n, column in given.items() if not (media and n == media.column)}
        if columns.get(TEXT) == Task.TEXT:
            columns[TEXT] = self._text_type(rows[0].cells[TEXT])
        schema = SchemaInference(columns, columns, self.decimal)
        values = [schema.values(row, columns) for row in rows]
        inputs = {name: [row[name] for row in values] for name in columns}
        if columns.get(TEXT) != given.get(TEXT) and len({*map(len, inputs[TEXT])}) > 1:
            raise InputError("the rows do not all have the same number of texts")
        if media and media.column in given:
            cells = (_file_or_array(row.cells[media.column], folder) for row in rows)
            inputs[media.column] = [_array_of(cell, media) for cell in cells]
        return inputs

    def _text_type(self, cell: Any) -> Column:
        count = len(cell) if isinstance(cell, Several | list | tuple) else 1
        if count > 1 and count not in self.predictor.task.text_columns:
            raise InputError(f"has {count} texts, which the model does not take together")
        return Task.TEXTS if count > 1 else Task.TEXT

    def _prompt(self, row: Row) -> Any:
        if isinstance(row.cells.get("prompt"), Several):
            row = row._replace(cells=SchemaInference(["prompt"], {}, self.decimal).typed(row))
        asked = question(row)
        if not (isinstance(asked, str) or {**self.predictor.options, **self._options}["chat"]):
            raise InputError(
                "is a conversation, which needs the chat template", hint="turn chat on"
            )
        return asked


def _at_fault(rows: Sequence[Row], function: Callable[[Sequence[Row]], T]) -> T:
    """`function(rows)`. If that refuses them, halving finds the row for the error to name."""
    try:
        return function(rows)
    except InputError as error:
        if len(rows) == 1:
            error.place = error.place or rows[0].place
        elif not error.place:
            _at_fault(rows[: len(rows) // 2], function)
            _at_fault(rows[len(rows) // 2 :], function)
        raise


def _array_of(cell: Any, media: Media) -> np.ndarray:
    """An array may be in the stored form already. Pixels from 0 to 1 are not."""
    kind = np.dtype(column_of(media).dtype).kind
    if isinstance(cell, np.ndarray) and (cell.shape, cell.dtype.kind) == (media.shape, kind):
        return cell
    return decoded(cell, media)


def _file_or_array(cell: Any, folder: Path) -> Any:
    if isinstance(cell, Mapping) and cell.get("bytes") is None:  # As `datasets` names a file.
        cell = cell.get("path", cell)
    if isinstance(cell, str | os.PathLike):
        if not (path := folder / Path(cell).expanduser()).is_file():
            raise InputError(f"there is no file {str(path)!r}")
        return path
    if hasattr(cell, "getexif"):  # One of Pillow's, which is then read just as its file would be.
        format = "TIFF" if cell.mode in _NOT_IN_PNG else "PNG"
        cell.save(file := io.BytesIO(), format, exif=cell.getexif(), compress_level=0)
        return file.getvalue()
    return cell


def _plain(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
