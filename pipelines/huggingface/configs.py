"""From a config.json to a model's type, and back. Neither needs the weights or a framework."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError, located
from plait.ops.expressions import resolve
from plait.ops.schema import validate
from plait.ops.spec import ModelSpec, merged
from plait.pipelines.data.hub import Repository
from plait.pipelines.data.task import find_task
from plait.pipelines.huggingface.config_keys import as_list, checked, not_implemented
from plait.pipelines.huggingface.families import FAMILIES
from plait.pipelines.huggingface.families.family import ConfigKey, Family
from plait.pipelines.huggingface.image_processor import PROCESSOR_FILE, with_processor
from plait.pipelines.models.model import Lineage, Model
from plait.pipelines.models.templates import template, up_to

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
_MAX_LABELS = 1_000_000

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
        _refuse_other_heads(config, family)
    config = checked(config, family)
    labels = _labels(config, family)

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
    if "pooler" in family.classifier:
        settings["pooler"] = new_head or labels is not None

    spec = validate(ModelSpec, merged(template(family.template), settings))
    if family.image_processor:  # Its template comes with a head.
        spec = up_to(spec, spec.body_outputs)
    lineage = Lineage(family=family.model_type, stops=stop_ids(config))
    task = "language" if family.language_model else "arrays"
    dtype = config.get("dtype", config.get("torch_dtype"))
    stored_as = dtype if dtype in ("bfloat16", "float16") else None
    model = Model(spec=spec, task=task, lineage=lineage, stored_as=stored_as)
    classifies = find_task("classify_images" if family.image_processor else "classify")
    return model.with_head(classifies).with_labels(labels) if labels else model


def stop_ids(config: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(i for i in as_list(config.get("eos_token_id")) if isinstance(i, int))


def config_of(model: Model, family: Family) -> dict[str, Any]:
    """The nearest that `family` has to the model. Only its graph can tell if they are the same."""
    ending = _classifies(family) if model.labels else family.language_model or "Model"
    config: dict[str, Any] = {
        "architectures": [family.title + ending],
        "model_type": family.model_type,
        "dtype": "float32",
    }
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
    if model.labels:
        config["id2label"] = {str(index): label for index, label in enumerate(model.labels)}
        config["label2id"] = {label: index for index, label in enumerate(model.labels)}
    return config


def _family(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"the model family {kind!r} is not supported" if kind else "has no model_type",
            hint=f"these are: {', '.join(FAMILIES)}",
        )
    return FAMILIES[kind]


def _classifies(family: Family) -> str:
    return "ForImageClassification" if family.image_processor else "ForSequenceClassification"


def _may_be_null(setting: str, key: ConfigKey) -> bool:
    return key.default is None or setting in ("kv_heads", "window")


def _refuse_other_heads(config: Mapping[str, Any], family: Family) -> None:
    endings = ("Model", _classifies(family), family.language_model, *family.pretraining)
    known = [family.title + ending for ending in endings if ending]
    for name in as_list(config.get("architectures") or []):
        # Early conversions of Llama spell it LLaMA.
        if str(name).lower() not in map(str.lower, known):
            raise InputError(
                f"architectures names {name}, whose head is not implemented",
                hint=f"these are: {', '.join(known)}. To train a new head on this body, give "
                "labelled data to experiment=classify",
            )


def _labels(config: Mapping[str, Any], family: Family) -> tuple[str, ...] | None:
    classes = as_list(config.get("architectures"))
    if not any(str(name).endswith(_classifies(family)) for name in classes):
        return None
    if config.get("problem_type") not in (None, "single_label_classification"):
        raise not_implemented("problem_type", config["problem_type"], "a row has one class")
    named = config.get("id2label")
    count = len(named) if isinstance(named, dict) else config.get("num_labels", 2)
    if not (isinstance(count, int) and 2 <= count <= _MAX_LABELS):
        raise not_implemented("num_labels", count, f"a classifier has 2 to {_MAX_LABELS:,}")
    if not isinstance(named, dict):
        return tuple(f"LABEL_{index}" for index in range(count))
    labels = tuple(str(named[str(index)]) for index in range(count) if str(index) in named)
    # ImageNet has two classes named "crane": a bird and a machine.
    uses = Counter(labels)
    labels = tuple(f"{name} ({n})" if uses[name] > 1 else name for n, name in enumerate(labels))
    if len(set(labels)) != count:
        raise InputError("id2label must give each number from 0 a name of its own")
    return labels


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
