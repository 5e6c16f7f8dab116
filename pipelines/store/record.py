"""What the store knows of an artifact."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import Field, field_serializer, field_validator

from plait.ops.schema import Config
from plait.pipelines.artifacts import ATTACHMENTS, ArtifactType, digest_json
from plait.pipelines.store.checkpoint_names import is_kept
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.weight_names import INDEX_SUFFIX, belongs_to

Inventory = dict[str, tuple[int, str]]
"""Each file's size and digest."""


class Record(Config):
    """All that is known of an artifact besides its files. It is the handle that tasks pass."""

    key: str
    parts: dict[str, Any]
    """What the key is a digest of."""
    type: ArtifactType
    files: Inventory
    seconds: float
    run_id: str | None = None
    """The run that made it."""
    metrics: dict[str, float] = Field(default_factory=dict)
    series: list[tuple[int, dict[str, float]]] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    facts: dict[str, str] = Field(default_factory=dict)
    reusable: bool = True
    """False if a file in its key changed while it was being made."""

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
        return content_digest(self.type.canonical(), self.files)

    @property
    def attachments(self) -> list[str]:
        return [name for name in self.files if name.startswith(f"{ATTACHMENTS}/")]


def own_files(kind: str, files: Inventory) -> Inventory:
    """Without a model's earlier checkpoints, which check themselves when they are opened."""
    return {name: (size, d) for name, (size, d) in files.items() if not is_kept(kind, name)}


def content_digest(type: dict[str, Any], files: Inventory) -> str:
    return digest_json([type, _counted(type["kind"], files)])


def _counted(kind: str, files: Inventory) -> dict[str, str]:
    own = own_files(kind, files).items()
    return {name: digest for name, (_, digest) in own if not name.startswith(f"{ATTACHMENTS}/")}


def is_dispensable(kind: str, name: str) -> bool:
    """People delete a model's optimizer state to save room. What resumes from it checks for it."""
    return kind == "model" and belongs_to("optimizer", name)


def contents(type: dict[str, Any], files: Inventory) -> dict[str, Any]:
    """What to compare between releases: the type, and the digests of all but descriptive files."""
    counted = _counted(type["kind"], files)
    compared = (
        name for name in counted if name.endswith(INDEX_SUFFIX) or not name.endswith(".json")
    )
    return {"type": type, "files": {name: counted[name] for name in compared}}


def first_damaged(folder: Path, files: Inventory) -> str | None:
    for name, (_, digest) in files.items():
        if not (folder / name).is_file() or known_digest(folder / name) != digest:
            return name
    return None


def inventory(folder: Path) -> Inventory:
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_size, known_digest(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
