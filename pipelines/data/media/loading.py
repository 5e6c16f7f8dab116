"""What reading images and reading sound share: finding the files, and one column to decode."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from plait.errors import InputError, located
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.load import LoadData
from plait.pipelines.data.media.decoding import column_of, decoded
from plait.pipelines.data.media.folder import METADATA_FILES, MediaFolder
from plait.pipelines.data.readers.cells import SchemaInference
from plait.pipelines.data.readers.folders import WHOLE, files_in
from plait.pipelines.data.readers.rows import Reading, Row, Selector, natural
from plait.pipelines.data.readers.sources import Source, made_for_datasets
from plait.pipelines.data.types import Column, Dataset, Media

_TABLES = {".parquet", ".json", ".jsonl", ".ndjson"}
"""Those whose cells can hold an image or a clip."""


class LoadMedia(LoadData):
    """Reads a folder of files, or a table with a column of them, into fixed-size arrays."""

    medium: ClassVar[str]
    """The name of the stored column, and of the config key that says where to find it."""
    suffixes: ClassVar[tuple[str, ...]]

    ignore: tuple[Annotated[str, Field(pattern=r"[^./]")], ...] = ()
    """Patterns such as `*.xml`, for files in the folder that are not to be read."""

    def media(self) -> Media:
        raise NotImplementedError

    def check(self, setting: Setting) -> Dataset:
        return super().check(setting).model_copy(update={"media": self.media()})

    def run(self, context: Context) -> Dataset:
        return super().run(context).model_copy(update={"media": self.media()})

    def _reading(self, *, limit: int | None = None) -> Reading:
        reading = super()._reading(limit=limit)
        selector: Selector = getattr(self, self.medium)
        return replace(reading, wanted={self.medium: selector, **reading.wanted})

    def _source(self, path: str) -> Source:
        root, found = local_files(Path(path).expanduser())
        ignored = {file for file in found if any(map(file.match, self.ignore))}
        files = sorted({*found} - ignored, key=lambda file: natural(str(file)))
        media = [file for file in files if file.suffix.lower() in self.suffixes]
        tables = [file for file in files if file.name in METADATA_FILES]
        others = sorted({*files} - {*media, *tables})
        if not media and (not others or any(_TABLES.intersection(f.suffixes) for f in others)):
            return super()._source(path)
        if others:
            pattern = f"*{others[0].suffix}" if others[0].suffix else others[0].name
            raise InputError(
                f"{len(others):,} file(s) are of no known {self.medium} format, such as "
                f"{others[0]}",
                place=path,
                hint=f"convert them to {self.suffixes[0]}, or pass over them with "
                f"""'data.ignore=["{pattern}"]'""",
            )
        merged = WHOLE in (self.splits.train, self.splits.validation)
        return MediaFolder(path, root, self.medium, media, tables, frozenset(ignored), merged)

    def _new_inference(self, reading: Reading) -> SchemaInference:
        return _MediaInference(self, reading)


class _MediaInference(SchemaInference):
    """Decoding is the slow part, so it is done for the first row and then only when storing."""

    def __init__(self, step: LoadMedia, reading: Reading) -> None:
        super().__init__(reading.wanted, step.column_types, step.decimal)
        self._media, self._tried = step.media(), False

    def see(self, row: Row) -> None:
        if not self._tried:
            self._decoded(row)
            self._tried = True
        super().see(row._replace(cells=self._without_medium(row.cells)))

    def columns(self) -> dict[str, Column]:
        return {self._media.column: column_of(self._media), **super().columns()}

    def values(self, row: Row, columns: Mapping[str, Column]) -> dict[str, Any]:
        rest = super().values(row, self._without_medium(columns))
        return {self._media.column: self._decoded(row), **rest}

    def _without_medium(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if name != self._media.column}

    def _decoded(self, row: Row) -> np.ndarray:
        with located(row.place):
            return decoded(row.cells[self._media.column], self._media)


def local_files(path: Path) -> tuple[Path, list[Path]]:
    """What a folder or a glob holds, and the folder whose subfolders are the splits or classes."""
    if path.is_dir():
        return path, [] if made_for_datasets(path) else files_in(path)
    if path.exists() or not glob.has_magic(str(path)):
        return path, []
    root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    matches = map(Path, glob.glob(str(path), recursive=True))
    return root, [match for match in matches if match.is_file()]
