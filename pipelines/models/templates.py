"""The packaged model templates, and changes to a model's YAML: other settings, or fewer nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from plait.ops.expressions import resolve
from plait.ops.graph import members
from plait.ops.sizes import symbol
from plait.ops.spec import ModelSpec, merged

OWN_MODELS = Path("conf", "model")
PACKAGED_MODELS = Path(str(files("plait.conf")), "model").resolve()


def template(name: str) -> dict[str, Any]:
    """What `model=NAME` gives when nothing is overridden."""
    return deepcopy(_read(name))


def parsed(text: str) -> dict[str, Any]:
    """YAML as Hydra reads it, in which `1e-5` is a number."""
    from omegaconf import OmegaConf

    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))


@cache
def _read(name: str) -> dict[str, Any]:
    own = parsed((PACKAGED_MODELS / f"{name}.yaml").read_text("utf-8"))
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


def up_to(spec: ModelSpec, outputs: Mapping[str, str]) -> ModelSpec:
    """With just these outputs, and only the inputs and nodes that they need."""
    needed, pending = set(), list(names_in(outputs))
    while pending:
        if (name := pending.pop()) not in needed and name in spec.graph:
            pending += names_in(resolve(spec.graph[name].inputs, spec.settings))
        needed.add(name)
    ties = resolve(spec.tie, spec.settings)
    kept = {
        "inputs": {name: given for name, given in spec.inputs.items() if name in needed},
        "graph": {name: node for name, node in spec.graph.items() if name in needed},
        "tie": {a: b for a, b in ties.items() if b and set(names_in([a, b])) <= needed},
        "outputs": dict(outputs),
        "body_outputs": {n: to for n, to in spec.body_outputs.items() if {*names_in(to)} <= needed},
    }
    return spec.model_copy(update=kept)


def names_in(references: object) -> Iterator[str]:
    """The inputs and nodes that a reference, or a list or mapping of them, starts from."""
    if isinstance(references, str):
        yield references.split(".")[0]
    for part in members(references).values():
        yield from names_in(part)
