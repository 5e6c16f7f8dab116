"""Fits the pipeline to where its model comes from: a template, a source or a torch module."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from plait.api.choices import (
    choice_of,
    leaves,
    overridden_keys,
    packaged_file,
    stated_by,
    stated_in_experiment,
)
from plait.api.variants import apply_variant, import_named, needs_head
from plait.errors import InputError
from plait.ops.spec import merged
from plait.pipelines.building.locating import locate
from plait.pipelines.huggingface.from_pretrained import pretrained_in
from plait.pipelines.models.model import Model
from plait.pipelines.models.named_code import TARGET
from plait.pipelines.models.templates import template


def apply_source(config: DictConfig, overrides: Sequence[str]) -> None:
    raw: Any = OmegaConf.to_container(config)
    model, typed = raw.get("model"), overridden_keys(overrides)
    if not (isinstance(model, dict) and isinstance(raw.get("steps"), dict)):
        return
    if raw.get("with_labels") and needs_head(config):
        apply_variant(config, "with_labels", typed)
    if TARGET in model:
        _start_from_module(config, model, typed)
    if TARGET in model or "graph" not in model:
        return
    _refill_slots(config.model, model)
    if config.model.get("source"):
        _start_from_source(config, model, typed)
    else:
        _start_from_scratch(config, typed, "is a template, with no weights and no tokenizer")


def _start_from_module(config: DictConfig, model: Mapping[str, Any], typed: set[str]) -> None:
    """Its arguments are what the user has written, and nothing that Plait's own files say."""
    stated = merged(stated_by("model"), stated_in_experiment("model"))
    packaged = {
        *_packaged_template(),
        *packaged_file(f"experiment/{choice_of('experiment')}").get("model", {}),
    }
    own = {key for key in model if key in stated or key not in packaged}
    own |= {key.split(".")[1] for key in typed if key.startswith("model.")}
    with open_dict(config):
        config.model = {"source": None, "revision": "main"} | {
            k: model[k] for k in model if k in own
        }
    if pretrained_in(model):
        apply_variant(config, "with_source", typed)
    else:
        _start_from_scratch(config, typed, "is a torch module, with no tokenizer")


def _steps(config: DictConfig) -> dict[str, dict[str, Any]]:
    raw: Any = OmegaConf.to_container(config.steps)
    return {name: step for name, step in raw.items() if isinstance(step, dict)}


def _refill_slots(section: DictConfig, model: dict[str, Any]) -> None:
    """`model.attention=OP` means `model.attention.op=OP`, and so keeps `causal` and the like."""
    for name, usual in _packaged_template().items():
        is_slot, op = isinstance(usual, dict) and "op" in usual, model.get(name)
        if is_slot and isinstance(op, str) and "$" not in op:
            section[name] = model[name] = {**usual, "op": op}


def _start_from_scratch(config: DictConfig, typed: set[str], what: str) -> None:
    if _lacks_tokenizer(_steps(config)):
        apply_variant(config, "from_scratch", typed)
    if _lacks_tokenizer(_steps(config)):
        raise InputError(
            f"{what}, but this pipeline starts from a pretrained model",
            place="model",
            hint="name a hub model, a folder or a run with model.source=... instead; or, to train "
            "it from scratch, add pipeline=fine_tune",
        )


def _start_from_source(config: DictConfig, model: Mapping[str, Any], typed: set[str]) -> None:
    raw: Any = OmegaConf.to_container(config)
    steps = _steps(config)
    if "model" in typed and not stated_by("model").get("source"):
        raise InputError(
            f"brings a graph of its own, but model={choice_of('model')} was asked for",
            place="model.source",
            hint="leave out one of the two; to put its weights into your graph, use model.load",
        )
    # These are read first, since they may refer to the template.
    window = OmegaConf.select(config, "with_source.context")
    changes = {
        key: OmegaConf.select(config, f"with_source.{key}")
        for key, _ in leaves(raw.get("with_source", {}).get("steps", {}), "steps.")
        if key.split(".")[1] in steps and key not in typed
    }
    with open_dict(config):
        for key, value in changes.items():
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            OmegaConf.update(config, key, value, merge=False, force_add=True)
        config.model = _own_settings(model, typed)
        _fit_to_source(config, window)


def _packaged_template() -> dict[str, Any]:
    """What Plait's own files say of the chosen model."""
    packaged: dict[str, Any] = {}
    for name in (*stated_by("model").get("defaults", ()), choice_of("model")):
        if packaged_file(f"model/{name}"):
            packaged = merged(packaged, template(str(name)))
    return packaged


def _own_settings(model: Mapping[str, Any], typed: set[str]) -> dict[str, Any]:
    """All but what packaged files say of the template. The imported model takes or refuses each."""
    packaged = _packaged_template()
    experiment = packaged_file(f"experiment/{choice_of('experiment')}")
    # Its references, such as to the size of the data's images, hold for any model.
    if not stated_by("experiment"):  # Or else a file of the user's has its name.
        packaged |= {k: v for k, v in experiment.get("model", {}).items() if "${" not in str(v)}
    own = _changes(packaged, model)
    for key in (key for key in typed if key.startswith("model.")):
        own = merged(own, _only(model, key.split(".")[1:]))
    return own


def _fit_to_source(config: DictConfig, window: object) -> None:
    """Take from the source the settings that steps refer to, and hold windows to `window`."""
    steps = json.dumps(OmegaConf.to_container(config.steps), default=str)
    missing = set(re.findall(r"\$\{model\.(\w+)", steps)) - set(config.model)
    if not (missing or isinstance(window, int)):
        return
    source = _open(config)
    for name in missing & source.spec.settings.keys():
        config.model[name] = source.spec.settings[name]
    if isinstance(window, int) and window < (source.context or 0):
        for section in (config.get("train"), config.get("bench")):
            if section is not None and section.get("context") is None:
                section.context = OmegaConf.select(config, "train.context") or window


def _open(config: DictConfig) -> Model:
    import_named(config)  # The model may have ops of the user's.
    source = locate(str(config.model.source), config.model.get("revision", "main"))
    # Only the body matters, and a head that is to be replaced need not be implemented.
    return source.model(new_head=True)


def _lacks_tokenizer(steps: Mapping[str, Any]) -> bool:
    """Whether a step takes its tokenizer from the manifest's model, which is given none."""
    wiring = {name: step.get("in") or {} for name, step in steps.items()}
    named = {name: inputs for name, inputs in wiring.items() if isinstance(inputs, dict)}
    suppliers = [inputs.get("tokenizer") for inputs in named.values()]
    return any(
        steps[name].get("base") == "${model}" and "tokenizer" not in inputs and name in suppliers
        for name, inputs in named.items()
    )


def _only(data: Any, path: Sequence[str]) -> Any:
    if not (path and isinstance(data, Mapping)):
        return data
    return {key: _only(part, path[1:]) for key, part in data.items() if key == path[0]}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, value in after.items():
        if key not in before or value != before[key]:
            nested = isinstance(value, Mapping) and isinstance(before.get(key), Mapping)
            changes[key] = _changes(before[key], value) if nested else value
    return changes
