"""Streams a file through a model. It is read twice, so that a bad row stops it before the work."""

from __future__ import annotations

import glob
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, get_args, get_origin

import pyarrow as pa

from plait.errors import InputError
from plait.pipelines.data import hub
from plait.pipelines.data.media.audio import LoadAudio
from plait.pipelines.data.media.images import LoadImages
from plait.pipelines.data.media.loading import local_files
from plait.pipelines.data.readers.batch import Batch, batched
from plait.pipelines.data.readers.folders import WHOLE
from plait.pipelines.data.readers.formats import FORMATS, format_of, read_batches, suffix_of
from plait.pipelines.data.readers.remote import is_url
from plait.pipelines.data.readers.rows import Dialect, Reading, Row, natural, pick
from plait.pipelines.data.readers.sources import Files, find_source
from plait.pipelines.data.types import TEXT, Media
from plait.pipelines.data.writing import common_type, type_of, write_table
from plait.pipelines.inference.rows import FILE_NAME, RowPredictor, Wanted
from plait.pipelines.models.saved import Note

_BATCHES_AT_A_TIME = 16
_ARROW_TYPES = {str: pa.large_string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}


@dataclass(frozen=True)
class Table:
    """The rows of a file, a folder, a glob or a URL, with all their columns."""

    path: str
    dialect: Dialect
    media: Media | None
    """If the model has one, images or clips are rows too, with their `file_name`."""

    def batches(
        self, wanted: Wanted, note: Note = lambda text: None
    ) -> Iterator[tuple[Path, Batch]]:
        """Each with the folder that its file names start from."""
        local = Path(self.path).expanduser()
        if not (local.exists() or is_url(self.path) or glob.has_magic(self.path)):
            raise hub.no_such_path(self.path)
        if self.media and (found := self._media_files(local, note)):
            folder, names = found
            rows = enumerate(({FILE_NAME: name} for name in names), 1)
            for batch in batched(rows, "", typed=True):
                yield folder, _FileNames(**vars(batch))
            return
        reading = Reading(self.dialect, wanted, note, verbatim=True)
        # To ask only for `text` is what tells a plain text file from a table saved as one.
        only_text = replace(reading, wanted={TEXT: TEXT})
        by_format = only_text if [*wanted.values()] == [TEXT] else reading
        if not isinstance(source := find_source(self.path, by_format, None, "main"), Files):
            raise InputError("is a saved data set", place=self.path, hint="name its files")
        for file in source.files_of(WHOLE):
            format = format_of(file, by_format)
            guessed = not self.dialect.format and FORMATS.get(suffix_of(file)) != format
            if guessed and format == "conll":
                hint = "set data.format=lines for a sentence on each line, or data.format=conll"
                raise _Ambiguous("may hold sentences or words", place=str(file), hint=hint)
            folder = file.parent if isinstance(file, Path) else Path()
            for batch in read_batches(file, "lines" if format == "text" else format, reading):
                yield folder, batch

    def find_columns(self, choices: Sequence[Wanted]) -> Wanted:
        """The first of them that the table has."""
        refusals = []
        for wanted in choices:
            try:
                for _, batch in islice(self.batches(wanted), 1):
                    pick(wanted, batch.columns.schema.names, batch.place(0))
                return wanted
            except _Ambiguous:
                raise
            except InputError as error:
                refusals.append(error)
        first = refusals[0]
        if "no column" in first.message or "no header" in first.message:
            names = " and ".join(map(repr, choices[0].values()))
            ways = "name the model's input with --column, by its heading or its number from 0"
            hint = ways if "no header" in first.message else f"{ways}; {first.hint}"
            raise InputError(f"has no column {names}", place=self.path, hint=hint)
        raise first

    def _media_files(self, path: Path, note: Note) -> tuple[Path, list[str]] | None:
        assert self.media
        suffixes = (LoadAudio if self.media.sample_rate else LoadImages).suffixes
        folder, files = (path.parent, [path]) if path.is_file() else local_files(path)
        names = [str(f.relative_to(folder)) for f in files if f.suffix.lower() in suffixes]
        if 0 < len(names) < len(files):
            other = min(file for file in files if file.suffix.lower() not in suffixes)
            note(f"passed over {len(files) - len(names):,} file(s) of other kinds, such as {other}")
        return (folder, sorted(names, key=natural)) if names else None


class _Ambiguous(InputError):
    """A file that could be read in two ways, whichever its columns are."""


class _FileNames(Batch):
    """Rows whose place is the file that they name."""

    def place(self, index: int) -> str:
        return json.loads(self.columns[FILE_NAME][index].as_py())


def predict_table(
    predict: RowPredictor, table: Table, out: Path, note: Note, progress: Callable[[int, int], None]
) -> int:
    """Write each row with its prediction, and give how many there are."""
    size = predict.predictor.batch_size * _BATCHES_AT_A_TIME
    types: dict[str, pa.DataType | None] = {}
    total = 0
    for folder, batch in table.batches(predict.wanted, note):
        predict.check(rows := list(batch.rows()), folder)
        total += len(rows)
        for field in batch.columns.schema:
            untyped = "arrow.json" in str(field.type)
            kind = type_of([row.cells[field.name] for row in rows]) if untyped else field.type
            types[field.name] = common_type(types.get(field.name, kind), kind)
    if not total:
        raise InputError(f"{table.path} has no rows")

    def predicted() -> Iterator[list[dict[str, Any]]]:
        done = 0
        for folder, rows in _chunks(table.batches(predict.wanted), size):
            progress(done, total)
            found = predict(rows, folder, done)
            yield [{**row.cells, **new} for row, new in zip(rows, found, strict=True)]
            done += len(rows)

    chunks = predicted()
    first, declared = next(chunks), predict.declared()
    for column in [column for column in first[0] if column not in types]:
        wanted, cells = declared.get(column), [row[column] for row in first]
        # A declared type also holds where the first rows have only empty lists.
        holds = wanted and isinstance(cells[0], get_origin(wanted) or wanted)
        types[column] = _arrow_type(wanted) if holds else type_of(cells)
    write_table(out, types, chain([first], chunks), note)
    return total


def _chunks(batches: Iterable[tuple[Path, Batch]], size: int) -> Iterator[tuple[Path, list[Row]]]:
    """Enough rows to sort into batches of like lengths, however the reader has cut them."""
    for folder, group in groupby(batches, lambda each: each[0]):
        rows = (row for _, batch in group for row in batch.rows())
        while chunk := list(islice(rows, size)):
            yield folder, chunk


def _arrow_type(kind: Any) -> pa.DataType:
    if container := get_origin(kind):
        inner = _arrow_type(get_args(kind)[-1])
        return pa.large_list(inner) if container is list else pa.map_(pa.string(), inner)
    return _ARROW_TYPES[kind]
