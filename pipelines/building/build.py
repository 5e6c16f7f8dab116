"""The step that turns a model's YAML into a checked graph with its first weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field

from plait.errors import InputError
from plait.ops.assembly import refuse_unused_settings
from plait.ops.expressions import mentioned
from plait.ops.lazy import Weights
from plait.ops.patterns import covers
from plait.ops.schema import validate
from plait.ops.spec import ModelSpec, NodeSpec
from plait.pipelines.artifacts import Artifact, digest_json
from plait.pipelines.building.from_module import FromModule
from plait.pipelines.building.locating import Source, locate
from plait.pipelines.building.module_heads import with_own_head
from plait.pipelines.building.overrides import overridden
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.task import Task, find_task, has_pairs, task_of, usual_tasks
from plait.pipelines.data.types import LABEL, TARGETS, TOKEN_TYPES, TOKENS, Dataset, Tokenizer
from plait.pipelines.files import files_among
from plait.pipelines.huggingface.sentence_transformers import MODULES_FILE
from plait.pipelines.models.edits.rewrites import Blend
from plait.pipelines.models.folder import write_model
from plait.pipelines.models.heads import head_nodes
from plait.pipelines.models.labels import extended
from plait.pipelines.models.model import Model
from plait.pipelines.models.named_code import TARGET
from plait.pipelines.models.tensors import listed
from plait.pipelines.models.trained_on import inherit
from plait.pipelines.models.weights import as_base
from plait.pipelines.step import Step, step
from plait.pipelines.tasks.embed import Embed
from plait.pipelines.tokenization.codec import Codec


@step("model.build")
class Build(Step):
    """Build the model that the config describes, with weights drawn from the seed.

    A tokenizer gives the setting `vocab`, and a data set gives `classes` and its task's head. With
    `source`, the graph, weights and tokenizer are imported from there, and all are trainable. With
    `_target_`, it is that torch module, and the other keys are its arguments.
    """

    version = 3
    runs = ("source",)
    model_config = ConfigDict(extra="allow")

    source: str | None = Field(None, min_length=1)
    """A hub name, a folder saved by transformers or by Plait, or a run id."""
    revision: str = "main"
    new_head: bool = False
    """Whether the task's head is drawn anew even if the source has one that fits the data."""
    as_trained: bool = Field(False, exclude_if=lambda given: not given)
    """Whether it is only to be scored: it keeps its classes, and no head may be drawn for it."""

    def check(
        self, setting: Setting, tokenizer: Tokenizer | None = None, data: Dataset | None = None
    ) -> Model:
        if self.new_head and not (self.source and data and task_of(data).head):
            raise InputError("needs model.source and labelled data", place="model.new_head")
        if self.source and self.passed_on():
            hint = "leave one out: a saved model names its own class"
            raise InputError(f"is set beside model.{TARGET}", place="model.source", hint=hint)
        if self.as_trained and not (self.source or self.passed_on()):
            hint = "set it to a hub name, a folder or a run"
            raise InputError(
                "is the model to score, and is not set", place="model.source", hint=hint
            )
        if self.source:
            model = self._imported(locate(self.source, self.revision), tokenizer, data)
        elif self.passed_on():
            made = FromModule(self.passed_on(), tokenizer, data)
            model = made.model(setting.seed)
            if self.as_trained:
                made.require_trained_head()
                _refuse_new_weights(model, "arrays")
        else:
            model = self._from_yaml(tokenizer, data)
        for training in (False, True):
            model.graph(training=training)
        if find_task(model.task) in usual_tasks():
            return model.model_copy(update={"task": _usual_task(model)})
        return model

    def reads(self) -> list[Path]:
        if self.source and (folder := Path(self.source).expanduser()).is_dir():
            return files_among(folder, locate(self.source).files())
        return []

    def passed_on(self) -> dict[str, Any]:
        """A torch module's `_target_` and arguments."""
        section = self.model_extra or {}
        revision = {} if self.revision == "main" else {"revision": self.revision}
        return section | revision if TARGET in section else {}

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        config = super().identity(inputs)
        # The order of nodes decides a definition's output, and of random draws.
        config["order"] = digest_json(_node_order(config))
        if self.source:
            source = locate(self.source, self.revision)
            config["revision"] = source.repository.identity(source.files())
        return config

    def run(
        self,
        context: Context,
        tokenizer: Artifact[Tokenizer] | None = None,
        data: Artifact[Dataset] | None = None,
    ) -> Model:
        model = self.check(
            context, tokenizer.type if tokenizer else None, data.type if data else None
        )
        known: Weights = {}
        if self.source:
            source = locate(self.source, self.revision)
            known = self._source_weights(source, model, context)
            inherit(context.output, source.repository)
            if source.codec and not tokenizer:
                source.codec.save(context.output)
        elif model.module:
            made = FromModule(self.passed_on(), model.tokenizer, data.type if data else None)
            known = made.weights(model, Codec.open(tokenizer.path) if tokenizer else made.codec)
            if made.codec and not tokenizer:
                made.codec.save(context.output)
        with TemporaryDirectory(dir=context.output) as scratch:
            # As a base, they are stored once, however many seeds and heads they are given.
            imported = as_base(known, Path(scratch)) if known and self.source else known
            weights = model.completed(imported, context.seed)
            write_model(context.output, model, weights, tokenizer.path if tokenizer else None)
        if self.source and (new := [name for name in weights if name not in known]):
            context.note(f"not from {self.source}, and so newly drawn: {listed(new)}")
        context.report(model.parameter_counts())
        return model

    def _from_yaml(self, tokenizer: Tokenizer | None, data: Dataset | None) -> Model:
        if self.revision != "main":
            raise InputError("has no meaning without model.source", place="model.revision")
        spec = validate(ModelSpec, self.model_extra, "model")
        sizes = {"vocab": tokenizer.vocab} if tokenizer else {}
        model = self._for_data(Model(spec=spec, sizes=sizes, tokenizer=tokenizer), data)
        # A setting may serve the head, or only the nodes that the head has replaced.
        of_head = mentioned(model.spec.model_dump())
        refuse_unused_settings(spec, "model", allowed=["context", "tied", *of_head])
        _check_sizes(model.spec, model.sizes)
        return model

    def _imported(self, source: Source, tokenizer: Tokenizer | None, data: Dataset | None) -> Model:
        task = task_of(data) if data else Task()
        pools_as_told = isinstance(task, Embed) and MODULES_FILE in source.repository.files
        new_head = bool(task.head) and not (self.as_trained or pools_as_told)
        model = self._for_data(source.model(new_head=new_head), data)
        if tokenizer and model.tokenizer and tokenizer.digest != model.tokenizer.digest:
            raise InputError(
                "has its own tokenizer, but is given another",
                place="model.source",
                hint="give model.build no tokenizer, and tokenizer.encode the model as its own, "
                "as `with_source` does in conf/pipeline/language_model.yaml",
            )
        changes = {
            "tokenizer": model.tokenizer or tokenizer,
            # What is trained is this pipeline's choice, not that of the run that made the source.
            "frozen": _grafted(model),
            "updates": 0,
            "continues": False,
        }
        model = overridden(model.model_copy(update=changes), self.model_extra or {})
        _check_sizes(
            model.spec, {**model.sizes, "vocab": model.tokenizer.vocab if model.tokenizer else None}
        )
        return model

    def _for_data(self, model: Model, data: Dataset | None) -> Model:
        """With the head of the data's task, and the data's classes after any that it keeps."""
        if data is None:
            return model
        task = task_of(data)
        if model.module and not model.spec.body_outputs.keys() - {"logits"}:
            return with_own_head(model, task if _needs_head(model, data) else None, self.new_head)
        if _needs_head(model, data):
            trained_for, model = model.task, model.with_head(task)
            if self.as_trained:
                _refuse_new_weights(model, trained_for)
        has_classes = data.labelled or (data.task and "classes" in model.sizes)
        if has_classes and not self.as_trained:
            kept = None if self.new_head else extended(model.labels or (), data.labels or ())
            model = model.with_labels(kept or data.labels)
        return model.for_pairs(pairs=has_pairs(data, task))

    def _source_weights(self, source: Source, model: Model, context: Context) -> Weights:
        """The source's weights for `model`, with its head if the model's classes start as those."""
        stored = source.model(new_head=model.has_head)
        before, now = stored.labels or (), model.labels or ()
        same_head = _head(stored) == _head(model) and bool(before) == bool(now)
        if self.new_head or not same_head or now[: len(before)] != before:
            arrays = source.weights(model, head=False, note=context.note)
            shapes = {n: v.value.shape for n, v in model.graph(training=True).variables.items()}
            return {n: array for n, array in arrays.items() if array.shape == shapes.get(n)}
        arrays = source.weights(model.with_labels(before) if before else model, note=context.note)
        if added := now[len(before) :]:
            context.note(f"the head keeps its trained classes, and gains {listed(added)}")
        for name, variable in model.graph(training=True).variables.items():
            if added and name in arrays and arrays[name].shape != variable.value.shape:
                grown = np.array(variable.initial(name, context.seed))
                grown[tuple(slice(size) for size in arrays[name].shape)] = arrays[name]
                arrays[name] = grown
        return arrays


def _needs_head(model: Model, data: Dataset) -> bool:
    task = task_of(data)
    if not task.head or task.name == model.task:
        return False
    if data.task and not {task, find_task(model.task)} <= {*usual_tasks()}:
        return True
    # Among the usual tasks, a model that reads the answers, or has no body, is the user's own.
    reads_answers = task.answers.keys() <= {*model.columns.values()}
    return bool(model.spec.body_outputs) and not reads_answers


def _head(model: Model) -> dict[str, NodeSpec]:
    return {name: model.spec.graph[name] for name in head_nodes(model.spec)}


def _refuse_new_weights(model: Model, trained_for: str) -> None:
    new = head_nodes(model.spec)
    own = model.module.variables if model.module else ()
    if any(name.split(".")[0] in new for name in model.graph().parameters if name not in own):
        has = f"its head is for {trained_for!r}" if find_task(trained_for).head else "it has none"
        raise InputError(
            f"scoring needs a trained head for this data's task, and {has}",
            place="model.source",
            hint="name a model that was trained for the task, or leave out pipeline=evaluate",
        )


def _usual_task(model: Model) -> str:
    """A model's YAML names no task, so its inputs and outputs tell."""
    of_text = {TOKENS, TOKEN_TYPES, "mask", TARGETS, LABEL}
    reads_text = model.tokenizer and {*model.columns.values()} <= of_text
    has_logits = "logits" in model.spec.outputs
    if has_logits and "classes" in model.sizes:
        return "classify" if reads_text else "classify_arrays"
    ops = {node.op for node in model.spec.graph.values()}
    generates = reads_text and (has_logits or "objective.language_model" in ops)
    return "language" if generates else "arrays"


def _grafted(model: Model) -> tuple[str, ...]:
    """The frozen parameters that are a graft's donor or tensor, which are never trained."""
    blends = [edit for edit in model.edits if isinstance(edit, Blend)]
    scopes = [f"{path}.{edit.name}" for edit in blends for path in edit.targets]
    return tuple(name for name in model.frozen if any(covers(scope, name) for scope in scopes))


def _node_order(data: object) -> list[object]:
    if not isinstance(data, dict):
        return []
    inner = [order for _, part in sorted(data.items(), key=str) for order in _node_order(part)]
    return [list(data["graph"]), *inner] if isinstance(data.get("graph"), dict) else inner


def _check_sizes(spec: ModelSpec, sizes: dict[str, int | None]) -> None:
    used = mentioned(spec.model_dump())
    for name, source in (("vocab", "a tokenizer"), ("classes", "labelled data")):
        given, found = spec.settings.get(name), sizes.get(name)
        if name in used and given is None and name not in sizes:
            raise InputError(
                "is not set", place=f"model.{name}", hint=f"set it, or give model.build {source}"
            )
        if isinstance(given, int) and found and given < found:
            raise InputError(
                f"is {given}, but {source} needs {found}",
                place=f"model.{name}",
                hint="set it to null to have it inferred",
            )
