"""The packaged model templates, and changes to a model's YAML: another head, or fewer nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from importlib.resources import files
from typing import Any, cast

from plait.ops.expressions import resolve
from plait.ops.graph import members
from plait.ops.sizes import symbol
from plait.ops.spec import ModelSpec, merged

HEAD = "head"
"""The node that gives a template's logits, whatever its task."""
CLASSIFIER = ("pooler", HEAD)
"""The nodes that a classifier may have beyond the body that was pretrained."""


def template(name: str) -> dict[str, Any]:
    """What `model=NAME` gives when nothing is overridden."""
    return deepcopy(_read(name))


@cache
def _read(name: str) -> dict[str, Any]:
    from omegaconf import OmegaConf

    text = (files("plait.conf") / "model" / f"{name}.yaml").read_text("utf-8")
    own = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))
    parents = [parent for parent in own.pop("defaults", ()) if parent != "_self_"]
    return merged(_read(parents[0]), own) if parents else own


def settings_of(spec: ModelSpec, sizes: Mapping[str, int | None]) -> dict[str, Any]:
    """What `$name` means in `spec`. A size that no run has told yet is a symbol."""
    unset = {name: n for name, n in sizes.items() if spec.settings.get(name) is None}
    return {
        **spec.settings,
        **{name: symbol(name) if n is None else n for name, n in unset.items()},
    }


def amended(spec: ModelSpec, changes: Mapping[str, Any]) -> ModelSpec:
    """`spec` with `changes` merged over it, as a manifest's overrides would be."""
    whole = spec.model_dump()
    return ModelSpec.model_validate(merged({**whole.pop("settings"), **whole}, changes))


def with_classifier(spec: ModelSpec) -> ModelSpec:
    """A decoder or encoder with a classifier for its head. Any other model is left as it is."""
    nodes = spec.graph
    if "embed" not in nodes or nodes["embed"].inputs != "tokens":
        return spec
    if {"allowed", "pooled"} <= nodes.keys() and HEAD not in nodes:
        head = template("head/pooled")
        return amended(spec, {key: spec.settings.get(key, value) for key, value in head.items()})
    decoder = "objective" in nodes and nodes["objective"].op == "objective.language_model"
    if decoder and HEAD in nodes and nodes[HEAD].inputs == "norm":
        return amended(spec, template("head/last_token"))
    return spec


def up_to(spec: ModelSpec, reference: str) -> ModelSpec:
    """Only the inputs and nodes that `reference` needs, with it as the one output, `result`."""
    needed, pending = set(), [reference.split(".")[0]]
    while pending:
        if (name := pending.pop()) not in needed and name in spec.graph:
            pending += _references(resolve(spec.graph[name].inputs, spec.settings))
        needed.add(name)
    ties = resolve(spec.tie, spec.settings)
    kept = {
        "inputs": {name: given for name, given in spec.inputs.items() if name in needed},
        "graph": {name: node for name, node in spec.graph.items() if name in needed},
        "tie": {a: b for a, b in ties.items() if b and set(_references([a, b])) <= needed},
        "outputs": {"result": reference},
    }
    return spec.model_copy(update=kept)


def _references(inputs: object) -> Iterator[str]:
    if isinstance(inputs, str):
        yield inputs.split(".")[0]
    for part in members(inputs).values():
        yield from _references(part)
