"""A store that is a folder, in which steps read and write directly."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from filelock import FileLock, Timeout

from plait.pipelines.artifacts import RECORD_FILE, Artifact, digest_json
from plait.pipelines.files import PARTIAL, partial_beside
from plait.pipelines.store.formats import Damaged, write_json
from plait.pipelines.store.record import Inventory, Record, first_damaged, is_dispensable, own_files
from plait.pipelines.store.volume import Volume


@dataclass(frozen=True)
class Store:
    """Artifacts and checkpoints by key. A run's id names folders here, so none is ever replaced."""

    location: str
    launch: str | None = None
    """The launch that uses it. `plait cache prune` spares what a live launch has pinned."""

    @property
    def volume(self) -> Volume:
        return Volume(self.location)

    @property
    def root(self) -> Path:
        """Where steps on this machine find its files."""
        return Path(self.location)

    def folder(self, key: str) -> Path:
        return self.root / "artifacts" / key

    def outbox(self, key: str) -> Path:
        """Where a finished artifact waits, with its record, until `commit` has stored it."""
        return self.folder(f"{key}-new")

    def checkpoints(self, key: str) -> Path:
        return self.root / "checkpoints" / key

    def address(self, key: str, area: str = "artifacts") -> str:
        """Means the same on every machine."""
        return self.volume.address(f"{area}/{key}")

    def pin(self, key: str) -> None:
        if self.launch:
            self.volume.write(f"launches/{self.launch}/{key}", {})

    def find(self, key: str) -> Record | None:
        """A step's newest artifact. None if there is none, or if it is damaged."""
        if (newest := self._newest(key)) != key:
            self.pin(newest)
        fields = self.describe(newest)
        return Record.model_validate(fields) if fields else None

    def describe(self, key: str) -> dict[str, Any] | None:
        """The record in a key's folder, unless a file that matters is lost or cut short."""
        fields = self.recorded(key)
        if not fields or fields.get("damaged"):
            return None
        sizes, kind = self.sizes(key, fields["files"]), fields["type"]["kind"]
        whole = (
            sizes[name] == size if name in sizes else is_dispensable(kind, name)
            for name, (size, _) in own_files(kind, fields["files"]).items()
        )
        return fields if all(whole) else None

    def sizes(self, key: str, files: Inventory) -> dict[str, int]:
        """Of the files that an artifact has. Its record lists `files`."""
        return self.volume.sizes(f"artifacts/{key}")

    def recorded(self, key: str) -> dict[str, Any]:
        """As plain values, so that a kind from a user's module needs no import."""
        return self.volume.read_if_whole(f"artifacts/{key}/{RECORD_FILE}")

    def holds(self, key: str) -> bool:
        """Whether anything is left of a finished artifact in a key's folder."""
        return bool(self.volume.sizes(f"artifacts/{key}"))

    def artifact(self, record: Record) -> Artifact[Any]:
        """Its files are not looked at, and those of a store at a URL may not be here yet."""
        return Artifact(self.folder(record.key), record.type, record.digest)

    def verified(self, record: Record) -> Artifact[Any]:
        """The artifact, once every byte is known to be as written. A damaged one becomes a miss."""
        if name := first_damaged(self.folder(record.key), self._needed(record)):
            self._discard(record.key, name)
        return self.artifact(record)

    @contextmanager
    def lease(self, key: str, waiting: Callable[[], None] = lambda: None) -> Iterator[Self]:
        """The sole right to make an artifact. The system ends it when its holder dies.

        Write through the store that this gives.
        """
        lock = FileLock(self.root / "leases" / key)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            waiting()
            lock.acquire()
        try:
            for left_over in self.folder(key).parent.glob(f"{PARTIAL}{key}-*"):
                shutil.rmtree(left_over)
            yield self
        finally:
            lock.release()

    def uncommitted(self, key: str) -> Record | None:
        """The artifact that an earlier attempt on this machine finished, but could not store."""
        if fields := Volume(str(self.outbox(key))).read_if_whole(RECORD_FILE):
            record = Record.model_validate(fields | {"key": key})
            if record.reusable and not first_damaged(self.outbox(key), record.files):
                return record
        return None

    def commit(self, made: Record) -> Record:
        """Store what is in the outbox, and give its record. The caller holds the key's lease.

        If earlier runs have an artifact under the key, it stays, and this one gets a new key.
        """
        outbox, earlier = self.outbox(made.key), self._newest(made.key)
        key = earlier
        if self.holds(earlier) and not self._mends(made, earlier):
            key = digest_json([made.key, made.run_id, made.seconds, made.digest])[:32]
            self._share_files(made, earlier)
        self.pin(key)
        record = made.model_copy(update={"key": key})
        self._send(outbox, record, made.key)
        if key != earlier:
            self.volume.write(f"latest/{made.key}.json", {"key": key})
        if key != made.key:
            write_json(outbox / RECORD_FILE, record.model_dump())
        shutil.rmtree(self.folder(key), ignore_errors=True)
        outbox.rename(self.folder(key))
        return record

    def pull_checkpoints(self, key: str) -> None:
        """Bring into `checkpoints(key)` what attempts on other machines have left."""

    def drop_checkpoints(self, key: str) -> None:
        shutil.rmtree(self.checkpoints(key), ignore_errors=True)
        self.volume.remove(f"origins/{key}.json")

    def _newest(self, key: str) -> str:
        return self.volume.read_if_whole(f"latest/{key}.json").get("key", key)

    def _needed(self, record: Record) -> Inventory:
        """Its files, less those that it can do without and has lost."""
        sizes, kind = self.sizes(record.key, record.files), record.type.kind
        files = own_files(kind, record.files)
        lost = {name for name in files if is_dispensable(kind, name) and name not in sizes}
        return {name: entry for name, entry in files.items() if name not in lost}

    def _mends(self, made: Record, key: str) -> bool:
        """Whether it has the very bytes that the damaged artifact in a key's folder once had."""
        fields, kind = self.recorded(key), made.type.kind
        same = own_files(kind, fields.get("files", {})) == own_files(kind, made.files)
        return bool(fields) and same and not self.describe(key)

    def _share_files(self, made: Record, key: str) -> None:
        """Files that the artifact in a key's folder has too take no more room."""
        for name, entry in made.files.items():
            if not first_damaged(self.folder(key), {name: entry}):
                file = self.outbox(made.key) / name
                with suppress(OSError):  # A file system without links.
                    os.link(self.folder(key) / name, link := partial_beside(file))
                    link.replace(file)
                    link.unlink(missing_ok=True)  # It stays if the two were one file already.

    def _send(self, folder: Path, record: Record, step_key: str) -> None:
        """Let other machines have the artifact that is in `folder`."""

    def _discard(self, key: str, damaged: str) -> NoReturn:
        """Its other files may be all that is left of a long run, so it is only marked."""
        if fields := self.recorded(key):
            self.volume.write(f"artifacts/{key}/{RECORD_FILE}", fields | {"damaged": damaged})
        raise Damaged(f"{self.address(key)}/{damaged} is damaged", hint="run again to make it anew")
