"""The graph around a torch module: its inputs, and as much of the task's head as it lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.errors import InputError
from plait.ops.sizes import show
from plait.ops.spec import ModelSpec, merged
from plait.pipelines.data.task import Task, task_of
from plait.pipelines.data.types import TARGETS, TOKENS, Dataset, Tokenizer
from plait.pipelines.models.heads import with_own_logits
from plait.pipelines.models.model import Model
from plait.pipelines.models.torch_module import NODE, TorchModule

LOGITS = f"{NODE}.logits"
_SCORES = ("loss", "accuracy", "predictions", "targets")
_LANGUAGE = {
    "inputs": {TARGETS: {"dtype": "int64", "shape": ["batch", "time"]}},
    "graph": {"objective": {"op": "objective.language_model", "in": [LOGITS, TARGETS]}},
    "body_outputs": {"logits": LOGITS},
    "outputs": {"logits": LOGITS, **{name: f"objective.{name}" for name in _SCORES}},
}


def with_objective(
    module: TorchModule,
    longest: int | None,
    tokenizer: Tokenizer | None,
    data: Dataset | None,
    labels: tuple[str, ...] | None,
) -> Model:
    """A module gives its own `loss`, or its task's `logits`, or what the task's head reads."""
    inputs, outputs = module.interface.inputs, module.interface.outputs
    task, place = task_of(data) if data else None, f"model ({module.name})"
    fields: dict[str, Any] = {
        "inputs": {name: given.model_dump() for name, given in inputs.items()},
        "graph": {NODE: {"op": module.name, "in": {name: name for name in inputs}}},
        "context": longest,
        "dropout": 0.0,  # That of a head which is put on it.
    }

    def model_of(more: dict[str, Any]) -> Model:
        spec = ModelSpec.model_validate(merged(fields, more))
        sizes = {"vocab": tokenizer.vocab} if tokenizer else {}
        return Model(spec=spec, module=module, sizes=sizes, tokenizer=tokenizer)

    own = {"outputs": {name: f"{NODE}.{name}" for name in outputs}}
    body = {name: f"{NODE}.{name}" for name in ("hidden", "pooled") if name in outputs}
    if "loss" in outputs:
        model = model_of(own).model_copy(update={"task": task.name} if task else {})
    elif task and task.head and "logits" in outputs:
        # To a head that has no last layer of its own, the module's result is what it reads.
        kind = "pooled" if len(outputs["logits"].shape) == 2 else "hidden"
        as_body = {"logits": LOGITS, kind: LOGITS}
        model = _under_head(model_of(own | {"body_outputs": as_body}), task, LOGITS)
    elif task and task.head and body:
        model = _under_head(model_of(own | {"body_outputs": body}), task, None)
    elif tokenizer and TOKENS in inputs and "logits" in outputs:
        _check_logits(module, ("batch", "time"), "vocab", tokenizer.vocab)
        return model_of(_LANGUAGE)
    else:
        wanted = "logits" if tokenizer or (task and task.head) else "a dict with its `loss`"
        found = ", ".join(outputs) or "no tensor"
        raise InputError(f"forward must give {wanted}, but gives {found}", place=place)
    if data and (data.labelled or "classes" in model.sizes):
        model = model.with_labels(labels)
        if model.spec.outputs.get("logits") == LOGITS:
            rows = outputs["logits"].shape[:-1]
            _check_logits(module, rows, "classes", model.sizes["classes"])
    return model


def with_own_head(saved: Model, task: Task | None, new_head: bool) -> Model:
    """A saved module that gives logits keeps its last layer, and so its classes.

    `task` is another than its own, whose head may then only read those logits.
    """
    assert saved.module
    readable = (
        task and isinstance(task.head, Mapping) and task.head.keys() & saved.spec.body_outputs
    )
    if new_head or (task and not readable):
        raise InputError(
            f"is the torch module {saved.module.name}, whose head cannot be replaced",
            place="model.source",
            hint="build it anew by its _target_, and bind these weights with a model.load step",
        )
    return saved.with_head(task) if task else saved


def _under_head(body: Model, task: Task, logits: str | None) -> Model:
    assert body.module
    if isinstance(task.head, Mapping) and not task.head.keys() & body.spec.body_outputs.keys():
        raise InputError(
            f"forward must give a dict with {' or '.join(task.head)}, for the task {task.name!r}",
            place=f"model ({body.module.name})",
        )
    model = body.with_head(task)
    return model.model_copy(update={"spec": with_own_logits(model.spec, logits)})


def _check_logits(
    module: TorchModule, axes: tuple[int | str, ...], size: str, least: int | None
) -> None:
    *leading, last = shape = module.interface.outputs["logits"].shape or (0,)
    if tuple(leading) != axes or isinstance(last, str) or last < (least or 0):
        wanted = ", ".join(map(str, (*axes, least or size)))
        raise InputError(
            f"must give logits of the shape [{wanted}], but gives {show(shape)}",  # type: ignore[arg-type]
            place=f"model ({module.name})",
            hint=f"an argument that is set to ${size} is given that size"
            if tuple(leading) == axes
            else "a language model gives them for every position; for a classifier, set data.label",
        )
