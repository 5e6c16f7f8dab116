"""Files by name under a folder or a URL, with every failure put as one kind of error."""

from __future__ import annotations

import errno
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import InputError, PlaitError
from plait.pipelines.files import FORMAT, PARTIAL, parse_json, partial_beside, write_json

ROOM_HINT = "make room, as with `plait cache prune`, and run again"
# What S3 answers to an exclusive write of a file that exists, or that a rival is writing.
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")


class StoreError(PlaitError):
    """The store cannot be reached, or will not take more."""


@dataclass(frozen=True)
class Volume:
    location: str

    @property
    def is_folder(self) -> bool:
        return "://" not in self.location

    def address(self, name: str) -> str:
        return f"{self.location}/{name}"

    def read(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file. One that is cut short raises `Damaged`."""
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            return parse_json(fs.cat_file(path), self.address(name))
        return None

    def write(self, name: str, fields: dict[str, Any], *, exclusive: bool = False) -> None:
        """With `exclusive`, which is for URLs, a file that exists raises FileExistsError."""
        with self._at(name, writing=True) as (fs, path):
            if self.is_folder:
                write_json(Path(path), fields)
            else:
                data = json.dumps({"format": FORMAT, **fields}).encode()
                fs.pipe_file(path, data, **({"mode": "create"} if exclusive else {}))

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._at(folder) as (fs, path):
            found = (entry.rstrip("/") for entry in fs.ls(path, detail=False))
            names = (entry.rpartition("/")[2] for entry in found if entry != path)
            return sorted(name for name in names if not name.startswith(PARTIAL))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all files below it, by their names from there."""
        with suppress(FileNotFoundError), self._at(folder) as (fs, path):
            found = fs.find(path, detail=True).items()
            return {n.removeprefix(f"{path}/"): i["size"] for n, i in found if i["type"] == "file"}
        return {}

    def modified(self, name: str) -> float | None:
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            return fs.modified(path).timestamp()
        return None

    def now(self) -> float:
        """By the clock that dates the files, since machines' own clocks disagree."""
        self.write(name := f"clock-{uuid.uuid4().hex}", {})
        try:
            return self.modified(name) or 0.0
        finally:
            self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            if fs.isdir(path):
                fs.rm(path, recursive=True)
            else:
                fs.rm_file(path)

    def upload(self, file: Path, name: str) -> None:
        with self._at(name, writing=True) as (fs, path):
            fs.put_file(str(file), path)

    def download(self, name: str, file: Path) -> bool:
        """False if there is no such file. `file` is never left half written."""
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            partial = partial_beside(file)
            try:
                fs.get_file(path, str(partial))
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
            return True
        return False

    @contextmanager
    def _at(self, name: str, *, writing: bool = False) -> Iterator[tuple[Any, str]]:
        from fsspec.core import url_to_fs

        try:
            # Other machines write here too, so no listing may be remembered.
            fs, root = url_to_fs(self.location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            hint = "pip install 'plait[s3]'" if self.location.startswith("s3") else ""
            raise InputError(f"{self.location}: {error}", place="store", hint=hint) from None
        path = f"{root.rstrip('/')}/{name}"
        try:
            if writing and not {"s3", "gs", "gcs", "abfs"} & set(fs.protocol):
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)  # Object stores have none.
            yield fs, path
        except PlaitError:
            raise
        except Exception as error:  # Each file system's library has errors of its own.
            if isinstance(error, FileExistsError if writing else FileNotFoundError):
                raise
            if any(code in str(error.__cause__) for code in _LOST_RACE):
                raise FileExistsError(path) from error
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            hint = ROOM_HINT if getattr(error, "errno", None) == errno.ENOSPC else ""
            raise StoreError(f"the store {self.location} failed: {cause}", hint=hint) from error
