"""From a config.json to a model's type, and back. Neither needs the weights or a framework."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError, located
from plait.ops.expressions import resolve
from plait.ops.schema import validate
from plait.ops.spec import ModelSpec, merged
from plait.pipelines.data.hub import Repository
from plait.pipelines.huggingface.config_keys import as_list, checked, not_implemented
from plait.pipelines.huggingface.families import FAMILIES
from plait.pipelines.huggingface.families.family import ConfigKey, Family
from plait.pipelines.huggingface.heads import head_fields, refuse_other_heads, with_named_head
from plait.pipelines.huggingface.image_processor import PROCESSOR_FILE, with_processor
from plait.pipelines.models.heads import POOLER
from plait.pipelines.models.model import Lineage, Model
from plait.pipelines.models.templates import template, up_to

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"

_TANH_GELU = {"op": "activation.gelu", "config": {"approximate": "tanh"}}
_ACTIVATIONS = {
    "gelu": {"op": "activation.gelu", "config": {}},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), _TANH_GELU),
    **{name: {"op": "activation.swish", "config": {}} for name in ("silu", "swish")},
    **{name: {"op": f"activation.{name}", "config": {}} for name in ("relu", "tanh", "quick_gelu")},
}
_LLAMA3_SCALING = {
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "context": "original_max_position_embeddings",
}


def read_model(repository: Repository, *, new_head: bool = False) -> Model:
    """The model that a folder's or hub repository's config.json describes."""
    if CONFIG_FILE not in repository.files:
        adapter = "adapter_config.json" in repository.files
        raise InputError(
            f"{repository.name} is not a model: it has no {CONFIG_FILE}",
            hint="it holds a PEFT adapter: merge that into its base model first" if adapter else "",
        )
    with located(f"{repository.name}/{CONFIG_FILE}"):
        model = model_from_config(repository.read_json(CONFIG_FILE), new_head=new_head)
    assert model.lineage
    family = FAMILIES[model.lineage.family]
    if not (family.image_processor and PROCESSOR_FILE in repository.files):
        return model
    with located(f"{repository.name}/{PROCESSOR_FILE}"):
        return with_processor(model, family, repository.read_json(PROCESSOR_FILE))


def model_from_config(config: Mapping[str, Any], *, new_head: bool = False) -> Model:
    """With `new_head`, the config may name a head that is not implemented."""
    family = _family(config)
    if not new_head:
        refuse_other_heads(config, family)
    config = checked(config, family)

    settings = dict(family.constants)
    for setting, key in family.settings.items():
        if (value := config.get(key.name, key.default)) is not None:
            settings[setting] = (
                key.read(value) if key.read else _to_setting(setting, key.name, value)
            )
        elif not _may_be_null(setting, key):
            raise InputError(f"{key.name} is null", hint="give it a value, or delete it")
    for key, implied in family.implied.items():
        if as_list(value := config.get(key.name, [*key.default])) != implied(settings):
            raise not_implemented(key.name, value, f"the other keys call for {implied(settings)}")
    if "balance" in settings:
        # transformers' shares of the tokens add up to top_k, and projection.moe's to 1.
        settings["balance"] *= settings["active_experts"]
    for setting, value in settings.items():  # So that `model.dropout` reaches all that equal it.
        if setting.endswith("_dropout") and value == settings.get("dropout"):
            settings[setting] = "$dropout"
    if POOLER in family.classifier and POOLER not in family.names:
        settings[POOLER] = None  # Until a head reads it.

    spec = validate(ModelSpec, merged(template(family.template), settings))
    if family.image_processor:  # Its template comes with a head.
        spec = up_to(spec, spec.body_outputs)
    lineage = Lineage(family=family.model_type, stops=stop_ids(config))
    task = "language" if family.language_model else "arrays"
    dtype = config.get("dtype", config.get("torch_dtype"))
    stored_as = dtype if dtype in ("bfloat16", "float16") else None
    model = Model(spec=spec, task=task, lineage=lineage, stored_as=stored_as)
    try:
        return with_named_head(model, config, family)
    except InputError:
        if new_head:
            return model
        raise


def stop_ids(config: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(i for i in as_list(config.get("eos_token_id")) if isinstance(i, int))


def config_of(model: Model, family: Family) -> dict[str, Any]:
    """The nearest that `family` has to the model. Only its graph can tell if they are the same."""
    config = {**head_fields(model, family), "model_type": family.model_type, "dtype": "float32"}
    settings = model.settings()
    for setting, key in family.settings.items():
        if setting in settings:
            value = resolve(settings[setting], settings)
            value = key.write(value) if key.write else _to_field(setting, value)
            if value is not None or _may_be_null(setting, key):
                config[key.name] = value
    for key, implied in family.implied.items():
        config[key.name] = implied(
            resolve({name: settings[name] for name in family.settings}, settings)
        )
    if "balance" in family.settings:
        config["router_aux_loss_coef"] /= config["num_experts_per_tok"]
    return config


def _family(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"the model family {kind!r} is not supported" if kind else "has no model_type",
            hint=f"these are: {', '.join(FAMILIES)}",
        )
    return FAMILIES[kind]


def _may_be_null(setting: str, key: ConfigKey) -> bool:
    return key.default is None or setting in ("kv_heads", "window")


def _to_setting(setting: str, name: str, value: Any) -> Any:
    if setting == "activation":
        if not isinstance(value, str) or value not in _ACTIVATIONS:
            raise not_implemented(name, value, f"these are: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[value]
    if setting == "rope_scaling":
        return _scaling(value)
    if not isinstance(value, int | float):
        raise InputError(f"{name} should be a number or a boolean, got {json.dumps(value)[:80]}")
    return value


def _scaling(given: Mapping[str, Any]) -> dict[str, Any] | None:
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise not_implemented("rope_scaling", kind, "these are: default, linear, llama3")
    keys = {"default": {}, "linear": {"factor": "factor"}, "llama3": _LLAMA3_SCALING}[kind]
    for name in given.keys() - {"rope_type", "type", _LLAMA3_SCALING["context"], *keys.values()}:
        raise not_implemented(f"rope_scaling.{name}", given[name], f"{kind!r} has no such key")
    for theirs in keys.values():
        if not isinstance(given.get(theirs), int | float):
            raise InputError(f"rope_scaling needs a number for {theirs}")
    return {ours: given[theirs] for ours, theirs in keys.items()} or None


def _to_field(setting: str, value: Any) -> Any:
    if setting == "activation":
        return next((name for name, slot in _ACTIVATIONS.items() if slot == value), "gelu")
    if setting != "rope_scaling" or not value:
        return value
    if not value.get("context"):
        return {"rope_type": "linear", "factor": float(value["factor"])}
    whole = {"low": 1, "high": 4, **value}
    factors = {theirs: float(whole[ours]) for ours, theirs in _LLAMA3_SCALING.items()}
    return {"rope_type": "llama3", **factors, _LLAMA3_SCALING["context"]: value["context"]}
