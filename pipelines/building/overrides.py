"""What a manifest's other `model` settings mean beside `model.source`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.errors import InputError, suggest
from plait.ops.expressions import mentioned
from plait.ops.spec import ModelSpec
from plait.pipelines.models.model import Model
from plait.pipelines.models.templates import amended


def overridden(model: Model, config: Mapping[str, Any]) -> Model:
    """The imported model with the settings in `config`, each of which is applied or refused."""
    if config.keys() & ModelSpec.model_fields.keys():
        raise InputError(
            "brings a graph of its own, but the manifest has another",
            place="model.source",
            hint="to put its weights into your graph, use a model.load step",
        )
    for name, value in config.items():
        model = _with_setting(model, name, value)
    return model


def _with_setting(model: Model, name: str, value: object) -> Model:
    if model.module and name not in mentioned(model.spec.model_dump(include={"graph"})):
        raise InputError(
            f"model.source is the torch module {model.module.name}, whose arguments are fixed",
            place=f"model.{name}",
            hint=f"leave it out or, if an experiment sets it, add ~model.{name}",
        )
    if name not in model.spec.settings:
        hint = suggest(name, model.spec.settings)
        raise InputError("model.source has no such setting", place=f"model.{name}", hint=hint)
    changed = model.model_copy(update={"spec": amended(model.spec, {name: value})})
    if _shapes(changed) != _shapes(model):
        windows = "set train.context and bench.context" if name == "context" else "leave it out"
        raise InputError(
            f"is {value!r}, but the weights of model.source are for {model.spec.settings[name]!r}",
            place=f"model.{name}",
            hint=windows,
        )
    return changed


def _shapes(model: Model) -> dict[str, object]:
    return {name: variable.value.shape for name, variable in model.graph().variables.items()}
