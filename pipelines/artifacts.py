"""What passes between steps: a folder of files, and a small description of them."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from plait.errors import InputError
from plait.ops.schema import Config

RECORD_FILE = "artifact.json"
ATTACHMENTS = "attachments"
"""A folder of files for people to look at, which are no part of an artifact's digest."""

_TYPES: dict[str, type[ArtifactType]] = {}


class ArtifactType(Config):
    """What is known of an artifact without opening it.

    Compiling works on these alone, with None for whatever only a run can tell. A step that has
    run returns the same type with those gaps filled, and it is stored beside the files.
    """

    kind: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "kind" in vars(cls):
            _TYPES[cls.kind] = cls

    def code(self) -> str:
        """A digest of any code that gives the artifact its meaning, such as a model's graph."""
        return ""

    def libraries(self) -> list[str]:
        """The distributions that such code uses, whose versions are then in keys."""
        return []

    def canonical(self) -> dict[str, Any]:
        """Without the fields that are at their defaults, so that a new field changes no key."""
        # As it reads from the store, where a default of () has become [] and so no longer is one.
        stored = self.model_validate(self.model_dump(mode="json"))
        return {"kind": self.kind, **stored.model_dump(mode="json", exclude_defaults=True)}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.model_dump(mode="json")}

    @staticmethod
    def from_json(data: dict[str, Any]) -> ArtifactType:
        fields = dict(data)
        kind = fields.pop("kind")
        if kind not in _TYPES:
            raise InputError(
                f"unknown kind of artifact {kind!r}", hint="name its module under `imports`"
            )
        return _TYPES[kind].model_validate(fields)


class Files(ArtifactType):
    """Files that no built-in step reads: a report, or the output of a user's step."""

    kind = "files"


T = TypeVar("T", bound=ArtifactType, covariant=True)


@dataclass(frozen=True)
class Artifact(Generic[T]):
    """A finished artifact in a local folder, which is not to be written to."""

    path: Path
    type: T
    digest: str = ""


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_json(value: object) -> str:
    """A digest in which the order of mapping keys does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
