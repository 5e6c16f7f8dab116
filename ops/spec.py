"""A model as YAML describes it, and the node syntax that pipelines share."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field, StringConstraints, field_validator, model_validator

from plait.errors import InputError
from plait.ops.schema import Config
from plait.ops.types import DType

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_-]*$")]


class NodeSpec(Config):
    """A named use of an op or a definition."""

    op: str | None = None
    slot: str | None = None
    """A setting that holds the `op` and `config`, so that an override can swap them."""
    inputs: Any = Field((), alias="in")
    base: Any = None
    config: dict[str, Any] = Field(default_factory=dict)
    when: Any = True
    """If false, the node stands for its first input."""

    @model_validator(mode="after")
    def _one_source(self) -> NodeSpec:
        if (self.op is None) == (self.slot is None):
            raise ValueError("give exactly one of op and slot")
        return self


class Definition(Config):
    """A graph that is used like an op. `config` has its own settings, with their defaults."""

    inputs: tuple[Name, ...] = ("x",)
    config: dict[str, Any] = Field(default_factory=dict)
    graph: dict[Name, NodeSpec] = Field(min_length=1)
    output: Any = None
    """A reference, or a list or mapping of them. By default the last node."""

    @field_validator("graph", mode="before")
    @classmethod
    def _without_deleted_nodes(cls, graph: Any) -> Any:
        return _without_nulls(graph)


class InputSpec(Config):
    """A tensor that a model takes."""

    shape: tuple[int | str, ...]
    """Numbers, `$` expressions, and names for the sizes that vary from call to call."""
    dtype: DType = "float32"
    column: str | None = None
    """The data column that feeds it, if that has another name."""


class ModelSpec(Config):
    """A model's YAML: its inputs, nodes, outputs and settings."""

    inputs: dict[Name, InputSpec] = Field(default_factory=dict)
    graph: dict[Name, NodeSpec] = Field(min_length=1)
    outputs: dict[Name, Any] = Field(min_length=1)
    body_outputs: dict[Name, str] = Field(default_factory=dict)
    """What a task's head may read, such as `hidden` and `pooled`."""
    definitions: dict[str, Definition] = Field(default_factory=dict)
    tie: dict[str, str | None] = Field(default_factory=dict)
    """Parameters that stand for others, as `head.weight: embed.weight`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """What `$name` refers to. In YAML, these are all the other top-level keys."""

    @model_validator(mode="before")
    @classmethod
    def _gather_settings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {key: value for key, value in data.items() if key in cls.model_fields}
        others = {key: value for key, value in data.items() if key not in known}
        for key in ("inputs", "graph", "outputs", "body_outputs", "definitions"):
            if key in known:
                known[key] = _without_nulls(known[key])
        return {**known, "settings": {**known.get("settings", {}), **others}}


def _without_nulls(section: Any) -> Any:
    """Merging cannot delete, so a null takes out what a parent template had."""
    if not isinstance(section, dict):
        return section
    return {name: part for name, part in section.items() if part is not None}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` on top of `base`, mapping by mapping."""
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def cycle_in(needs: Mapping[str, Iterable[str]]) -> list[str]:
    """Names that need each other, with the first one again at the end. Empty if there are none."""
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def in_order(needs: Mapping[str, Iterable[str]]) -> list[str]:
    """The names as written, except that each comes after those that it needs."""
    needs = {name: [n for n in needed if n in needs] for name, needed in needs.items()}
    if cycle := cycle_in(needs):
        raise InputError(f"these nodes form a cycle: {' -> '.join(cycle)}")
    done: dict[str, None] = {}
    pending = list(reversed(needs))
    while pending:
        if waiting := [name for name in needs[pending[-1]] if name not in done]:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)
