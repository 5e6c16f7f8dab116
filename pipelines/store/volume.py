"""Files by name under a folder or a URL, with every failure put as one kind of error."""

from __future__ import annotations

import asyncio
import errno
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import InputError, PlaitError
from plait.pipelines.files import PARTIAL, partial_beside
from plait.pipelines.store.formats import Damaged, NewerFormat, decode, encode, write_json

ROOM_HINT = "make room, as with `plait cache prune`, and run again"
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")
"""Those that can create a file atomically. fsspec's other file systems look first, then write."""
ANSWER_SECONDS = 20
_SLOWEST_BYTES_A_SECOND = 2**15
# s3fs has ten connections, and the heartbeat must find one free during a large transfer.
_S3_OPTIONS = {"max_concurrency": 8}
# What S3 answers to an exclusive write of a file that exists, or that a rival is writing.
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")


class StoreError(PlaitError):
    """The store cannot be reached, or will not take more."""


@dataclass(frozen=True)
class Volume:
    """A folder, or a prefix in an object store."""

    location: str

    @property
    def is_folder(self) -> bool:
        return "://" not in self.location

    def address(self, name: str) -> str:
        return f"{self.location}/{name}"

    def read(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file. One that is cut short raises `Damaged`."""
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            return decode(self.address(name), self._call(fs, "cat_file", path))
        return None

    def read_if_whole(self, name: str) -> dict[str, Any]:
        """No fields, if the file is missing or damaged."""
        with suppress(Damaged):
            return self.read(name) or {}
        return {}

    def read_all(self, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each JSON file's stem and fields. One that cannot be read does not hide the others."""
        for name in self.names(folder):
            with suppress(NewerFormat):
                if fields := self.read_if_whole(f"{folder}/{name}"):
                    yield name.removesuffix(".json"), fields

    def write(self, name: str, fields: dict[str, Any], *, exclusive: bool = False) -> None:
        """With `exclusive`, which is for URLs, a file that exists raises FileExistsError."""
        with self._at(name, writing=True) as (fs, path):
            if self.is_folder:
                write_json(Path(path), fields)
            else:
                data = encode(name, fields).encode()
                mode = "create" if exclusive else "overwrite"
                self._call(fs, "pipe_file", path, data, size=len(data), mode=mode)

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._at(folder) as (fs, path):
            found = (entry.rstrip("/") for entry in self._call(fs, "ls", path, detail=False))
            names = (entry.rpartition("/")[2] for entry in found if entry != path)
            return sorted(name for name in names if not name.startswith(PARTIAL))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all files below it, by their names from there."""
        with suppress(FileNotFoundError), self._at(folder) as (fs, path):
            found = self._call(fs, "find", path, detail=True).items()
            return {n.removeprefix(f"{path}/"): i["size"] for n, i in found if i["type"] == "file"}
        return {}

    def modified(self, name: str) -> float | None:
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            if "s3" in fs.protocol:  # Its `modified` cannot be given a time limit.
                return self._call(fs, "info", path)["LastModified"].timestamp()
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
            if self._call(fs, "isdir", path):
                self._call(fs, "rm", path, recursive=True)
            else:
                self._call(fs, "rm_file", path)

    def upload(self, file: Path, name: str) -> None:
        with self._at(name, writing=True) as (fs, path):
            self._call(fs, "put_file", str(file), path, size=file.stat().st_size)

    def copy(self, source: str, name: str, size: int) -> bool:
        """Inside the store, with no transfer. False if there is no such file."""
        with suppress(FileNotFoundError), self._at(source) as (fs, path):
            self._call(fs, "cp_file", path, path.removesuffix(source) + name, size=size)
            return True
        return False

    def download(self, name: str, file: Path) -> bool:
        """False if there is no such file. `file` is never left half written."""
        with suppress(FileNotFoundError), self._at(name) as (fs, path):
            size = self._call(fs, "size", path)
            partial = partial_beside(file)
            try:
                self._call(fs, "get_file", path, str(partial), size=size)
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
            return True
        return False

    def _call(self, fs: Any, method: str, *args: Any, size: int = 0, **options: Any) -> Any:
        """One of fsspec's calls, which moves about `size` bytes, with a time limit.

        Left alone, s3fs asks a server that hangs 25 times, for 15 seconds each. A transfer may
        rightly take hours, so meanwhile a small request shows whether the server still answers.
        """
        if not fs.async_impl:
            return getattr(fs, method)(*args, **options)
        deadline = time.monotonic() + ANSWER_SECONDS + size // _SLOWEST_BYTES_A_SECOND
        coroutine = getattr(fs, f"_{method}")(*args, **options)  # fsspec's asynchronous interface.
        running = asyncio.run_coroutine_threadsafe(coroutine, fs.loop)
        try:
            while not wait([running], min(ANSWER_SECONDS, deadline - time.monotonic())).done:
                if time.monotonic() >= deadline:
                    raise StoreError(f"the store {self.location} does not answer")
                self.modified("is-it-there")
            return running.result()
        finally:
            running.cancel()

    @contextmanager
    def _at(self, name: str, *, writing: bool = False) -> Iterator[tuple[Any, str]]:
        from fsspec.core import url_to_fs

        is_s3 = self.location.startswith("s3")
        try:
            # Other machines write here too, so no listing may be remembered.
            options = {"use_listings_cache": False, **(_S3_OPTIONS if is_s3 else {})}
            fs, root = url_to_fs(self.location, **options)
        except (ImportError, ValueError) as error:
            hint = "pip install 'plait[s3]'" if is_s3 else ""
            raise InputError(f"{self.location}: {error}", place="store", hint=hint) from None
        path = f"{root.rstrip('/')}/{name}"
        try:
            if writing and self.is_folder:
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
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
