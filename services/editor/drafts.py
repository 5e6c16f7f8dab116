"""Reads a half-built model, so that one ill-formed part does not cost the rest their shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait.errors import InputError
from plait.ops.assembly import refuse_unused_settings
from plait.ops.findings import Fault, Findings
from plait.pipelines.models.model import Model
from plait.pipelines.planning.costing.presets import standing_alone

_UNREADABLE = "$plait_unreadable"
"""No model has this setting, so the compiler takes what reads it for unknown, and goes on."""


def read_draft(config: dict[str, Any], problems: Findings) -> Model:
    """With a stand-in for each ill-formed node, input or section, which `problems` is told of."""
    whole = config
    while True:
        try:
            model = standing_alone(config)
            break
        except InputError as error:
            mended = _with_stand_in(config, error.place.split(".")[1:])
            if mended == config:
                raise
            problems.faults.append(Fault(error, written=error.place))
            config = mended
    if config is whole:
        with problems.attempt("model"):
            refuse_unused_settings(model.spec, "model", allowed=["context"])
    return model


def is_stand_ins(fault: Fault) -> bool:
    return _UNREADABLE in fault.error.message


def _with_stand_in(owner: dict[str, Any], path: Sequence[str]) -> dict[str, Any]:
    """`owner` is the model or a definition. It stays as it is if the mistake is in no one part."""

    def with_part(section: str, name: str, part: Mapping[str, Any]) -> dict[str, Any]:
        return {**owner, section: {**owner[section], name: part}}

    match path:
        case ["graph", name, *_]:
            return with_part("graph", name, {"op": _UNREADABLE})
        case ["graph"]:
            return {**owner, "graph": {"_": {"op": _UNREADABLE}}}
        case ["outputs"]:
            return {**owner, "outputs": {"_": _UNREADABLE}}
        case ["inputs", name, _, *_]:
            return with_part("inputs", name, {"shape": [_UNREADABLE]})
        case ["definitions", name, "graph", *inner] if name in owner["definitions"]:
            definition = _with_stand_in(owner["definitions"][name], ["graph", *inner])
            return with_part("definitions", name, definition)
    return owner
