"""The artifact store: one folder for each key, which appears whole or not at all."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field, field_serializer, field_validator

from plait.ops.schema import Config
from plait.pipelines.artifacts import (
    ATTACHMENTS,
    RECORD_FILE,
    Artifact,
    ArtifactType,
    digest_file,
    digest_json,
)
from plait.pipelines.files import PARTIAL, Damaged, read_json, write_json
from plait.pipelines.keys import Key


class Record(Config):
    """All that is known of an artifact besides its files. It is the handle that tasks pass."""

    key: str
    parts: dict[str, Any]
    """What the key is a digest of."""
    type: ArtifactType
    files: dict[str, tuple[int, str]]
    """Each file's size and digest."""
    seconds: float
    run_id: str | None = None
    """The run that made it."""
    metrics: dict[str, float] = Field(default_factory=dict)
    series: list[tuple[int, dict[str, float]]] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    facts: dict[str, str] = Field(default_factory=dict)

    @field_validator("type", mode="before")
    @classmethod
    def _parse_type(cls, value: Any) -> Any:
        return ArtifactType.from_json(value) if isinstance(value, dict) else value

    @field_serializer("type")
    def _write_type(self, type: ArtifactType) -> dict[str, Any]:
        return type.to_json()

    @property
    def digest(self) -> str:
        """Of the contents, so that a step that reruns to the same result invalidates nothing."""
        files = {name: d for name, (_, d) in self.files.items() if name not in self.attachments}
        return digest_json([self.type.to_json(), files])

    @property
    def attachments(self) -> list[str]:
        return [name for name in self.files if name.startswith(f"{ATTACHMENTS}/")]


def inventory(folder: Path) -> dict[str, tuple[int, str]]:
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_size, digest_file(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


@dataclass(frozen=True)
class Store:
    root: Path

    def folder(self, key: str) -> Path:
        return self.root / "artifacts" / key

    def checkpoints(self, key: str) -> Path:
        return self.root / "checkpoints" / key

    def find(self, key: str) -> Record | None:
        """None if there is no such artifact, or if it has lost a file or part of one."""
        folder = self.folder(key)
        try:
            record = Record.model_validate(read_json(folder / RECORD_FILE))
            whole = all(
                (folder / n).stat().st_size == size for n, (size, _) in record.files.items()
            )
        except (Damaged, FileNotFoundError):
            return None
        return record if whole else None

    def artifact(self, record: Record) -> Artifact[Any]:
        return Artifact(self.folder(record.key), record.type, record.digest)

    def verified(self, record: Record) -> Artifact[Any]:
        """The artifact, once every byte is known to be as written. A damaged one is discarded."""
        folder = self.folder(record.key)
        for name, (_, digest) in record.files.items():
            if not (folder / name).is_file() or digest_file(folder / name) != digest:
                (folder / RECORD_FILE).unlink(missing_ok=True)
                raise Damaged(f"{folder / name} is damaged", hint="run again to make it anew")
        return self.artifact(record)

    @contextmanager
    def lease(self, key: str, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """The sole right to make an artifact. The system ends it when its holder dies."""
        lock = FileLock(self.root / "leases" / key)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            waiting()
            lock.acquire()
        try:
            for left_over in self.folder(key).parent.glob(f"{PARTIAL}{key}-*"):
                shutil.rmtree(left_over)
            yield
        finally:
            lock.release()

    def remember(self, label: str, key: Key) -> None:
        """Note a step's latest key, to explain its next miss."""
        write_json(self._history(label), {"parts": key.parts})

    def explain_miss(self, label: str, key: Key) -> str:
        try:
            earlier = read_json(self._history(label))["parts"]
        except Damaged:
            return "not run before"
        return key.changes_from(earlier) or "not in the store"

    def _history(self, label: str) -> Path:
        return self.root / "history" / f"{digest_json(label)[:32]}.json"
