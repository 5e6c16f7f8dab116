"""The format number of each kind of stored JSON file, and the converters from older ones.

The rest of the code knows only the newest formats. When a kind changes so that an earlier Plait
would misread it, raise its number. An older file needs a converter, unless it reads as it is.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from plait.errors import InputError
from plait.pipelines.files import write_text

Fields: TypeAlias = dict[str, Any]


class Damaged(InputError):
    """A stored file is missing, cut short or changed."""


class NewerFormat(InputError):
    """A stored file was written by a later release."""


@dataclass(frozen=True)
class Format:
    """How one kind of file is written now."""

    number: int
    converters: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)
    """From the format of that number to the next."""
    unnumbered: bool = False
    """Whether files of format 1 say no number."""


def _with_body_outputs(fields: Fields) -> Fields:
    """In format 1, a head found its place by the names that the text templates gave their nodes."""
    spec = fields["spec"]
    nodes = spec["graph"]
    if {"allowed", "layers", "pooled"} <= nodes.keys():
        spec.setdefault("body_outputs", {"hidden": "layers", "pooled": "pooled"})
    elif {"embed", "norm", "head"} <= nodes.keys() and nodes["head"]["in"] in ("norm", "pooled"):
        spec.setdefault("body_outputs", {"hidden": "norm"})
        if nodes["head"]["in"] == "norm":
            spec["body_outputs"].setdefault("logits", "head")
    return fields


def _with_task(fields: Fields) -> Fields:
    """In format 1, a model named no task: what it was for was told from its graph."""
    spec = fields["spec"]
    columns = {given.get("column") or name for name, given in spec["inputs"].items()}
    reads_text = fields["tokenizer"] and columns <= {"tokens", "mask", "targets", "label"}
    has_logits = "logits" in spec["outputs"]
    if has_logits and "classes" in fields["sizes"]:
        return {**fields, "task": "classify" if reads_text else "classify_arrays"}
    ops = {node["op"] for node in spec["graph"].values()}
    generates = reads_text and (has_logits or "objective.language_model" in ops)
    return {**fields, "task": "language" if generates else "arrays"}


def _without_kind(fields: Fields) -> Fields:
    """The model's own task says what `kind` did."""
    del fields["usage"]["kind"]
    return fields


def _with_best_score(fields: Fields) -> Fields:
    """In format 1, the best model was always the one with the lowest loss."""
    fields["position"]["best_score"] = fields["position"].pop("best_loss", None)
    return fields


def _without_summaries(fields: Fields) -> Fields:
    """A model that waits for MLflow used to be described in a tag of its run."""
    for write in fields["letters"]:
        write.get("model", {}).pop("summary", None)
    return fields


FORMATS: dict[str, Format] = {
    "model.json": Format(2, {1: lambda fields: _with_task(_with_body_outputs(fields))}),
    "checkpoint.json": Format(2, {1: _with_best_score}),
    "*.index.json": Format(1),
    "series.json": Format(1),
    "usage.json": Format(2, {1: _without_kind}),
    "provenance.json": Format(1, unnumbered=True),
    "artifact.json": Format(2),
    "shelf.json": Format(1),
    "runs/*": Format(2),
    "imports/*": Format(1),
    "origins/*": Format(1),
    "courses/*": Format(1),
    "latest/*": Format(1),
    "indexes/*": Format(1),
    "bases/*": Format(1),
    "keys/*": Format(1),
    "spool/*/*": Format(3, {2: _without_summaries}),
    "uploads/lists/*": Format(1),
    "found/*/*": Format(1),
    "*": Format(1),  # Leases and heartbeats, which last only as long as a launch.
}
"""By the end of a file's path. The first that matches counts."""


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_text(path, encode(str(path), fields))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return decode(str(path), path.read_bytes())
    except FileNotFoundError as error:
        raise Damaged(f"{path} is missing or damaged ({error})") from None


def encode(path: str, fields: Fields) -> str:
    return json.dumps({"format": _format_of(path).number, **fields}, indent=1)


def decode(path: str, data: bytes | str) -> Fields:
    """The file's fields in the newest format."""
    newest = _format_of(path)
    try:
        fields = json.loads(data)
        number = int(fields.pop("format", 1 if newest.unnumbered else None))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is missing or damaged ({error})") from None
    if number > newest.number:
        raise NewerFormat(
            f"{path} was written by a newer Plait: it has format {number}, "
            f"and this one reads up to {newest.number}",
            hint="upgrade Plait",
        )
    for older in range(number, newest.number):
        if convert := newest.converters.get(older):
            fields = convert(fields)
    return fields


def _format_of(path: str) -> Format:
    return next(format for end, format in FORMATS.items() if PurePosixPath(path).match(end))
