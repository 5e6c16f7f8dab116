"""Which task the head that a config.json names is for, and what it calls each task's head."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError
from plait.pipelines.data.task import find_task
from plait.pipelines.huggingface.config_keys import as_list, not_implemented
from plait.pipelines.huggingface.families.family import Family
from plait.pipelines.models.model import Model

_TAGS = "ForTokenClassification"
_PROBLEMS = {
    "classify": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regress": "regression",
}
_MAX_LABELS = 1_000_000


def refuse_other_heads(config: Mapping[str, Any], family: Family) -> None:
    tags = None if family.image_processor else _TAGS
    endings = ("Model", _classifies(family), tags, family.language_model, *family.pretraining)
    known = [family.title + ending for ending in endings if ending]
    for name in as_list(config.get("architectures") or []):
        # Early conversions of Llama spell it LLaMA.
        if str(name).lower() not in map(str.lower, known):
            raise InputError(
                f"architectures names {name}, whose head is not implemented",
                hint=f"these are: {', '.join(known)}. To train a new head on this body, give "
                "labelled data to experiment=classify",
            )


def with_named_head(body: Model, config: Mapping[str, Any], family: Family) -> Model:
    """With the head that `architectures` names, if it is a task's."""
    classes = [str(name) for name in as_list(config.get("architectures"))]
    if any(name.endswith(_TAGS) for name in classes):
        return body.with_head(find_task("tag")).with_labels(labels_of(config))
    if not any(name.endswith(_classifies(family)) for name in classes):
        return body
    labels = labels_of(config)
    task = _task_for(config.get("problem_type"), len(labels), family)
    model = body.with_head(find_task(task))
    return model if task == "regress" else model.with_labels(labels)


def labels_of(config: Mapping[str, Any]) -> tuple[str, ...]:
    named = config.get("id2label")
    count = len(named) if isinstance(named, dict) else config.get("num_labels", 2)
    if not (isinstance(count, int) and 1 <= count <= _MAX_LABELS):
        raise not_implemented("num_labels", count, f"a head has 1 to {_MAX_LABELS:,}")
    if not isinstance(named, dict):
        return unnamed(count)
    labels = tuple(str(named[str(index)]) for index in range(count) if str(index) in named)
    # ImageNet has two classes named "crane": a bird and a machine.
    uses = Counter(labels)
    labels = tuple(f"{name} ({n})" if uses[name] > 1 else name for n, name in enumerate(labels))
    if len(set(labels)) != count:
        raise InputError("id2label must give each number from 0 a name of its own")
    return labels


def unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def head_kind(model: Model) -> str | None:
    """The built-in task that the model's is or inherits from, if its head may be exported."""
    for name in ("embed", "tag", "multi_label", "regress"):
        if isinstance(find_task(model.task), type(find_task(name))):
            return name
    return "classify" if model.labels else None


def head_fields(model: Model, family: Family) -> dict[str, Any]:
    """What a config.json says of the model's head."""
    kind = head_kind(model)
    endings = {None: family.language_model or "Model", "embed": "Model", "tag": _TAGS}
    name = family.title + endings.get(kind, _classifies(family))
    fields: dict[str, Any] = {"architectures": [name]}
    if kind in _PROBLEMS:
        fields["problem_type"] = _PROBLEMS[kind]
    if labels := unnamed(1) if kind == "regress" else model.labels:
        fields["id2label"] = {str(index): label for index, label in enumerate(labels)}
        fields["label2id"] = {label: index for index, label in enumerate(labels)}
    return fields


def _classifies(family: Family) -> str:
    return "ForImageClassification" if family.image_processor else "ForSequenceClassification"


def _task_for(problem: object, outputs: int, family: Family) -> str:
    """As in transformers, a head with one output is a regression unless it says otherwise."""
    problem = problem or _PROBLEMS["regress" if outputs == 1 else "classify"]
    task = next((name for name, its in _PROBLEMS.items() if its == problem), None)
    if task is None or (family.image_processor and task != "classify"):
        known = [_PROBLEMS["classify"]] if family.image_processor else _PROBLEMS.values()
        raise not_implemented("problem_type", problem, f"these are: {', '.join(known)}")
    if task == ("classify" if outputs == 1 else "regress"):
        raise not_implemented("num_labels", outputs, "a regression has 1, and a classifier more")
    return "classify_images" if family.image_processor else task
