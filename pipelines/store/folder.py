"""A store that is a folder, in which steps read and write directly."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from filelock import FileLock, Timeout

from plait.credentials import scrub
from plait.pipelines.artifacts import RECORD_FILE, Artifact, digest_json
from plait.pipelines.files import PARTIAL, Damaged
from plait.pipelines.keys import Key
from plait.pipelines.store.record import Record, first_damaged
from plait.pipelines.store.volume import Volume


@dataclass(frozen=True)
class Store:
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

    def checkpoints(self, key: str) -> Path:
        return self.root / "checkpoints" / key

    def address(self, key: str, shelf: str = "artifacts") -> str:
        """Means the same on every machine."""
        return self.volume.address(f"{shelf}/{key}")

    def pin(self, key: str) -> None:
        if self.launch:
            self.volume.write(f"launches/{self.launch}/{key}", {})

    def find(self, key: str) -> Record | None:
        """None if there is no such artifact, or if it has lost a file or part of one."""
        fields = self.describe(key)
        return Record.model_validate(fields) if fields else None

    def describe(self, key: str) -> dict[str, Any] | None:
        """As `find`, but as plain values, so that a kind from a user's module needs no import."""
        with suppress(Damaged):
            if fields := self.volume.read(f"artifacts/{key}/{RECORD_FILE}"):
                sizes = self.volume.sizes(f"artifacts/{key}")
                if all(sizes.get(name) == size for name, (size, _) in fields["files"].items()):
                    return fields
        return None

    def artifact(self, record: Record) -> Artifact[Any]:
        """Its files are not looked at, and those of a store at a URL may not be here yet."""
        return Artifact(self.folder(record.key), record.type, record.digest)

    def verified(self, record: Record) -> Artifact[Any]:
        """The artifact, once every byte is known to be as written. A damaged one is discarded."""
        if name := first_damaged(self.folder(record.key), record.files):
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

    def publish(self, record: Record) -> None:
        """Let other machines have the artifact that is now in `folder(key)`."""

    def push_checkpoints(self, key: str) -> None:
        """Let other machines have what is now in `checkpoints(key)`."""

    def pull_checkpoints(self, key: str) -> None:
        """Bring into `checkpoints(key)` what attempts on other machines have left."""

    def drop_checkpoints(self, key: str) -> None:
        shutil.rmtree(self.checkpoints(key), ignore_errors=True)

    def remember(self, label: str, key: Key) -> None:
        """Note a step's latest key, to explain its next miss."""
        self.volume.write(_history(label), {"parts": scrub(key.parts)})

    def explain_miss(self, label: str, key: Key) -> str:
        with suppress(Damaged):
            if earlier := self.volume.read(_history(label)):
                return Key(scrub(key.parts)).changes_from(earlier["parts"]) or "not in the store"
        return "not run before"

    def _discard(self, key: str, damaged: str) -> NoReturn:
        self.volume.remove(f"artifacts/{key}/{RECORD_FILE}")
        raise Damaged(f"{self.address(key)}/{damaged} is damaged", hint="run again to make it anew")


def _history(label: str) -> str:
    return f"history/{digest_json(label)[:32]}.json"
