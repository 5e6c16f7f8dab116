"""The step that turns a model's YAML into a checked graph with its first weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict

from plait.errors import InputError
from plait.ops.assembly import refuse_unused_settings
from plait.ops.expressions import mentioned
from plait.ops.registry import user_ops
from plait.ops.schema import validate
from plait.ops.spec import ModelSpec
from plait.pipelines.artifacts import Artifact, digest_json
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.types import Dataset, Tokenizer
from plait.pipelines.models.folder import write_model
from plait.pipelines.models.model import Model
from plait.pipelines.step import Step, step


@step("model.build")
class Build(Step):
    """Build the model that the config describes, with weights drawn from the seed.

    A tokenizer gives the setting `vocab`, and a labelled data set gives `classes`.
    """

    model_config = ConfigDict(extra="allow")

    def check(
        self, setting: Setting, tokenizer: Tokenizer | None = None, data: Dataset | None = None
    ) -> Model:
        spec = validate(ModelSpec, self.model_extra, "model")
        refuse_unused_settings(spec, "model", allowed=["context"])
        sizes: dict[str, int | None] = {}
        if tokenizer:
            sizes["vocab"] = tokenizer.vocab
        if data and data.labelled:
            sizes["classes"] = len(data.labels) if data.labels else None
        _check_sizes(spec, sizes)
        labels = data.labels if data else None
        model = Model(spec=spec, sizes=sizes, tokenizer=tokenizer, labels=labels)
        for training in (False, True):
            model.graph(training=training)
        return model

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        config = super().identity(inputs)
        # The order of nodes decides a definition's output, and of random draws.
        config["order"] = digest_json(_node_order(config))
        if user_ops():
            config["code"] = self.check(Setting(), **inputs).code()
        return config

    def run(
        self,
        context: Context,
        tokenizer: Artifact[Tokenizer] | None = None,
        data: Artifact[Dataset] | None = None,
    ) -> Model:
        model = self.check(context, tokenizer and tokenizer.type, data and data.type)
        graph = model.graph(training=True)
        arrays = graph.initial_arrays(context.seed)
        write_model(context.output, model, arrays, tokenizer and tokenizer.path)
        context.report({"model/parameters": sum(arrays[name].size for name in graph.parameters)})
        return model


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
