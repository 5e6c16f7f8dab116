"""What a `data.path` names: built-in data, files here or at a URL, or a hub data set."""

from __future__ import annotations

import glob
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from plait.errors import InputError, suggest
from plait.pipelines.artifacts import digest_json
from plait.pipelines.data import hub
from plait.pipelines.data.media.hub_files import AUDIO_FOLDER, FOLDER_BUILDERS, media_in, with_files
from plait.pipelines.data.readers.batch import Batch
from plait.pipelines.data.readers.built_in import BUILT_IN
from plait.pipelines.data.readers.columnar import ROWS_AT_A_TIME, names_chosen, numbered
from plait.pipelines.data.readers.folders import WHOLE, by_split, files_in, is_data, others_than
from plait.pipelines.data.readers.formats import FORMATS, format_of, read_batches, suffix_of
from plait.pipelines.data.readers.remote import (
    DataFile,
    digest_of,
    folder_of,
    is_url,
    path_of,
    public,
    remote_files,
)
from plait.pipelines.data.readers.rows import Reading, Row, from_records, natural
from plait.pipelines.data.readers.text import read_text

_MEDIA_AT_A_TIME = 16


class Source(ABC):
    name: str
    document = False
    """Whether to read it with `text` rather than `rows`."""

    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the contents do, and not when they are moved or touched."""

    def files(self) -> list[Path]:
        """Those on this machine that it reads."""
        return []

    def splits(self) -> Sequence[str]:
        return [WHOLE]

    def files_of(self, split: str) -> Sequence[DataFile]:
        """Those of a split, or of `WHOLE`, where the splits are made of files."""
        return []

    def without(self, held_out: Sequence[DataFile]) -> Source:
        """The source as it would be if those files were not in it."""
        return self

    def text(self, split: str, reading: Reading) -> Iterator[str]:
        raise NotImplementedError

    @abstractmethod
    def rows(self, split: str, reading: Reading) -> Iterator[Row]: ...


class Tables(Source):
    """A source whose rows come as Arrow batches."""

    @abstractmethod
    def batches(self, split: str, reading: Reading) -> Iterator[Batch]: ...

    def rows(self, split: str, reading: Reading) -> Iterator[Row]:
        return (row for batch in self.batches(split, reading) for row in batch.rows())


def find_source(path: str, reading: Reading, config: str | None, revision: str) -> Source:
    if path.startswith("builtin:"):
        return BuiltIn(path.removeprefix("builtin:"))
    if is_url(path):
        found, folder = remote_files(path)
        if folder is None:
            return Files(public(path), found, reading)
        found = [file for file in found if is_data(file.url.removeprefix(folder))]
        return Files(folder, _of_known_formats(folder, found, reading), reading)
    local = Path(path).expanduser()
    if local.is_file():
        return Files(path, [local], reading)
    if local.is_dir():
        if config is not None or made_for_datasets(local):
            return HubDataset(hub.resolve(path), config)
        return Files(path, _of_known_formats(str(local), files_in(local), reading), reading)
    if glob.has_magic(path):
        matches = [Path(match) for match in glob.glob(str(local), recursive=True)]
        if files := [match for match in matches if match.is_file()]:
            return Files(path, files, reading)
        raise InputError(f"no file matches {path}")
    if suffix_of(local) in FORMATS or not hub.is_hub_name(path):
        raise hub.no_such_path(path)
    return HubDataset(hub.resolve(path, revision, "dataset"), config)


class BuiltIn(Source):
    def __init__(self, name: str) -> None:
        if name not in BUILT_IN:
            raise InputError(f"no built-in data named {name!r}", hint=suggest(name, BUILT_IN))
        self.name, self._contents = name, BUILT_IN[name]()
        self.document = isinstance(self._contents, str)

    def digest(self) -> str:
        text = json.dumps(self._contents, default=lambda raw: hashlib.sha256(raw).hexdigest())
        return hashlib.sha256(text.encode()).hexdigest()

    def text(self, split: str, reading: Reading) -> Iterator[str]:
        yield str(self._contents)

    def rows(self, split: str, reading: Reading) -> Iterator[Row]:
        assert not isinstance(self._contents, str)
        places = ((f"{self.name}, row {n}", row) for n, row in enumerate(self._contents, 1))
        return from_records(places, reading.wanted)


class Files(Tables):
    """Files read one after another, in natural order; or by split, if their names tell it."""

    def __init__(self, name: str, files: Sequence[DataFile], reading: Reading) -> None:
        self.name, self._reading = name, reading
        if not files:
            raise InputError(f"{name} holds no data files")
        files = sorted(files, key=lambda file: natural(str(file)))
        self._formats = {file: format_of(file, reading) for file in files}
        texts = [file for file in files if self._formats[file] == "text"]
        self.document = bool(texts)
        if texts and len(texts) < len(files):
            table = next(file for file in files if file not in texts)
            pattern = f"{folder_of(table)}/*{path_of(table).suffix}"
            raise InputError(
                f"{texts[0]} is a continuous text, but {table} is a table",
                hint=f"choose one kind with a glob, such as '{pattern}'",
            )
        self._splits = by_split(files)

    def digest(self) -> str:
        try:
            return digest_json(
                {
                    split: [(self._formats[file], digest_of(file)) for file in files]
                    for split, files in self._splits.items()
                }
            )
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", place=error.filename) from error

    def files(self) -> list[Path]:
        return [file for files in self._splits.values() for file in files if isinstance(file, Path)]

    def splits(self) -> Sequence[str]:
        return list(self._splits)

    def files_of(self, split: str) -> Sequence[DataFile]:
        return list(self._formats) if split == WHOLE else self._splits.get(split, [])

    def without(self, held_out: Sequence[DataFile]) -> Source:
        # A table's copy is found row by row, and counted. A text has no rows to find.
        rest = others_than(held_out, self.files_of(WHOLE), self.name, copies=self.document)
        return Files(self.name, rest, self._reading)

    def text(self, split: str, reading: Reading) -> Iterator[str]:
        begun = False
        for file in self.files_of(split):
            for index, block in enumerate(read_text(file, reading.dialect.encoding)):
                yield reading.file_break + block if begun and index == 0 else block
                begun = True

    def batches(self, split: str, reading: Reading) -> Iterator[Batch]:
        for file in self.files_of(split):
            yield from read_batches(file, self._formats[file], reading)


class HubDataset(Tables):
    """A hub data set, or a folder laid out as one or written by `save_to_disk`."""

    def __init__(self, repository: hub.Repository, config: str | None) -> None:
        self.name, self._repository, self._config = repository.name, repository, config

    def digest(self) -> str:
        return self._repository.identity(f.relative_to(self.name).as_posix() for f in self.files())

    def files(self) -> list[Path]:
        folder = Path(self.name)
        files = [] if self._repository.commit else [folder / "README.md", *files_in(folder)]
        return [file for file in files if file.is_file()]

    def splits(self) -> Sequence[str]:
        return list(self._streams)

    def batches(self, split: str, reading: Reading) -> Iterator[Batch]:
        table, where = self._streams[split], f"{self.name} ({split})"
        if reading.limit is None and table.info.builder_name != AUDIO_FOLDER:
            table = self._load(streaming=False)[split]
        features, classes = table.features or {}, ()
        if features and reading.wanted:
            chosen = names_chosen(reading, list(features), where)
            table = table.select_columns(sorted(set(chosen.values())))
            reading = replace(reading, wanted=chosen)
            named = next((chosen[r] for r in ("label", "labels", "tags") if r in chosen), None)
            feature = features.get(named)  # That of a list holds the feature of its items.
            classes = tuple(getattr(getattr(feature, "feature", feature), "names", ()))
        size = _MEDIA_AT_A_TIME if media_in(table) else ROWS_AT_A_TIME
        size = min(size, reading.limit or size)
        for batch in numbered(self._chunks(table, size), reading, where):
            yield _with_class_names(batch, classes) if classes else batch

    def rows(self, split: str, reading: Reading) -> Iterator[Row]:
        rows = super().rows(split, reading)
        # Only these builders keep their paths inside the data set. Any other may name any file.
        follows_paths = self._streams[split].info.builder_name in FOLDER_BUILDERS
        return map(with_files, rows) if follows_paths else rows

    def _chunks(self, table: Any, size: int) -> Iterator[pa.RecordBatch]:
        """As Arrow, past the decoders of `datasets`: that of sound needs FFmpeg."""
        with hub.hub_errors(self.name, "dataset"):  # A stream goes on asking the hub.
            for chunk in table.with_format("arrow").iter(size):
                yield from chunk.to_batches()

    @cached_property
    def _streams(self) -> dict[str, Any]:
        streams = self._load(streaming=True)
        of_files = any(table.info.builder_name in FOLDER_BUILDERS for table in streams.values())
        if of_files and self._repository.commit:  # They would download and decode every file.
            return self._load(streaming=True, decode_num_threads=0)
        return streams

    def _load(self, *, streaming: bool, **options: int) -> dict[str, Any]:
        import datasets

        name, commit = self.name, self._repository.commit
        try:
            with hub.hub_errors(name, "dataset"), quiet(datasets):
                if commit is None and _saved_to_disk(Path(name)):
                    loaded = datasets.load_from_disk(name)
                    return dict(loaded) if isinstance(loaded, dict) else {WHOLE: loaded}
                # Its cache knows local files by their times, so they are always streamed.
                streaming = streaming or commit is None
                # Without the hub, it serves the newest copy in its cache, of any commit or subset.
                cache = Path(datasets.config.HF_DATASETS_CACHE, "plait", commit or "local")
                cache /= digest_json(self._config)[:16]
                loaded = datasets.load_dataset(
                    name,
                    self._config,
                    revision=commit,
                    streaming=streaming,
                    cache_dir=str(cache),
                    **options,
                )
                if not streaming:
                    self._repository.remember()
                return dict(loaded)
        except InputError:
            raise
        except (ValueError, FileNotFoundError, RuntimeError) as error:
            cause = str(error).partition("\nExample of usage")[0].replace("\n", " ")
            hint = "set data.config" if "config" in cause.lower() else ""
            raise InputError(f"cannot load {name}: {cause}", hint=hint) from error


@contextmanager
def quiet(datasets: Any) -> Iterator[None]:
    """Left alone, it draws progress bars, and reports even a local file's loading."""
    with ExitStack() as stack:
        stack.enter_context(hub.switched(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


def _with_class_names(batch: Batch, classes: tuple[str, ...]) -> Batch:
    import pyarrow.compute as pc

    if (
        "label" not in batch.columns.schema.names
    ):  # The numbers in a list are named when it is read.
        return replace(batch, classes=classes)
    numbers = batch.columns["label"]  # The hub marks a row that has no label with -1.
    names = pa.array(classes).take(pc.if_else(pc.less(numbers, 0), None, numbers))
    columns = batch.columns.set_column(batch.columns.schema.names.index("label"), "label", names)
    return replace(batch, columns=columns, classes=classes)


def _saved_to_disk(folder: Path) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all((folder / name).is_file() for name in names) for names in marks)


def made_for_datasets(folder: Path) -> bool:
    card = folder / "README.md"
    has_configs = card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())
    return bool(has_configs) or _saved_to_disk(folder)


def _of_known_formats(
    folder: str, files: Sequence[DataFile], reading: Reading
) -> Sequence[DataFile]:
    unknown = sorted(str(file) for file in files if suffix_of(file) not in FORMATS)
    if unknown and reading.dialect.format is None:
        known = (path_of(file).suffix for file in files if suffix_of(file) in FORMATS)
        raise InputError(
            f"{len(unknown):,} file(s) are of no known format, such as {unknown[0]}",
            place=folder,
            hint="set data.format to read them, or choose files with a glob such as "
            f"'{folder.rstrip('/')}/**/*{min(known, default='.csv')}'",
        )
    return files
