"""The type of a model artifact: all that is needed to build its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from pydantic import Field

from plait.ops.assembly import build_graph
from plait.ops.expressions import mentioned, resolve
from plait.ops.fingerprint import fingerprint
from plait.ops.graph import Graph
from plait.ops.lazy import Weights
from plait.ops.namespace import Namespace
from plait.ops.registry import user_ops
from plait.ops.schema import Config
from plait.ops.sizes import Size, symbol
from plait.ops.spec import ModelSpec
from plait.ops.tracing import Rewrite
from plait.ops.types import Precision
from plait.pipelines.artifacts import ArtifactType
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.task import Task, find_task
from plait.pipelines.data.types import Media, Tokenizer
from plait.pipelines.models.edits.rewrites import Edit, rewrites_of
from plait.pipelines.models.heads import for_pairs, with_head, without_feeds
from plait.pipelines.models.named_code import packages_used, source_digest
from plait.pipelines.models.preference import with_dpo
from plait.pipelines.models.templates import settings_of
from plait.pipelines.models.torch_module import TorchModule

_DECIDE_THE_GRAPH = {
    "spec",
    "module",
    "sizes",
    "edits",
    "frozen",
    "stored_as",
    "probes",
    "dpo_beta",
}
_GRAPHS: dict[str, Graph] = {}
"""The latest that were asked for. One run's checks ask for the same few dozens of times."""
_GRAPHS_KEPT = 8


class Lineage(Config):
    """Where an imported model came from."""

    family: str
    stops: tuple[int, ...] = ()
    """The ids that end a generated text, besides the tokenizer's end token."""
    generation: dict[str, Any] = Field(default_factory=dict)
    """What its generation_config.json sets, besides ids."""
    labels: tuple[str, ...] | None = None
    """The classes that its config.json numbers, in that order."""
    source: str | None = None
    commit: str | None = None


class Model(ArtifactType):
    """A graph as YAML, and all that is known of it besides its weights."""

    kind = "model"

    spec: ModelSpec
    module: TorchModule | None = Field(None, exclude_if=lambda module: module is None)
    """The user's `nn.Module`, if one of the nodes of `spec` stands for one."""
    task: str = "arrays"
    """What its outputs are for. model.build names it."""
    sizes: dict[str, int | None] = Field(default_factory=dict)
    """Sizes that come from data, such as `vocab` and `classes`. None until a run tells them."""
    tokenizer: Tokenizer | None = None
    framing: Framing = Framing()
    """How its latest training applied the tokenizer."""
    labels: tuple[str, ...] | None = None
    media: Media | None = None
    """The form of the images or clips that it was last trained on."""
    lineage: Lineage | None = None
    edits: tuple[Edit, ...] = ()
    frozen: tuple[str, ...] = ()
    """The parameters that training leaves alone."""
    stored_as: Literal["bfloat16", "float16"] | None = None
    """The type of its pretrained weights, if that is half precision. Plans count on it."""
    probes: tuple[str, ...] = ()
    """Nodes whose results are outputs too, under their paths."""
    dpo_beta: float | None = Field(None, exclude_if=lambda beta: beta is None)
    """If set, its graph takes preference pairs and gives DPO's loss. `plain` is without that."""
    updates: int = 0
    """How many updates the training that made these weights had done."""
    continues: bool = False
    """Whether training is to go on from its optimizer state and position, rather than afresh."""

    def graph(
        self,
        *,
        training: bool = False,
        precision: Precision = "fp32",
        sizes: Mapping[str, Size] | None = None,
        rewrites: Sequence[Rewrite] = (),
        place: str = "model",
    ) -> Graph:
        """`sizes` may fix input axes such as `batch`. What is not known stays symbolic.

        `rewrites` meet each op as it is finally called, inside the model's own edits.
        """
        # A user's op can be declared anew at any time, so only built-in graphs are remembered.
        if rewrites or user_ops():
            return self._traced(training, precision, sizes, rewrites, place)
        key = repr((self.model_dump(include=_DECIDE_THE_GRAPH), training, precision, sizes, place))
        graph = _GRAPHS.pop(key, None) or self._traced(training, precision, sizes, (), place)
        _GRAPHS[key] = graph
        for oldest in list(_GRAPHS)[:-_GRAPHS_KEPT]:
            _GRAPHS.pop(oldest, None)
        return graph

    def _traced(
        self,
        training: bool,
        precision: Precision,
        sizes: Mapping[str, Size] | None,
        rewrites: Sequence[Rewrite],
        place: str,
    ) -> Graph:
        known = {name: symbol(name) if n is None else n for name, n in self.sizes.items()}
        names = Namespace(self.spec.definitions, self.settings())
        module, spec = self.module, self._with_objective()
        graph = build_graph(
            module.declared_in(spec) if module else spec,
            {**known, **(sizes or {})},
            training=training and not self.dpo_beta,  # Its reference has no dropout.
            precision=precision,
            place=place,
            rewrites=[
                *([module.rewrite] if module else []),
                *rewrites,
                *rewrites_of(self.edits, names),
            ],
        )
        frozen = graph.parameters.keys() & self.frozen
        stored = self.stored_as if keeps_half(precision) else None
        parameters = {
            name: replace(graph.parameters[name], trainable=False, stored=stored) for name in frozen
        }
        read = {
            ".".join(filter(None, (path, part))): value
            for path in self.probes
            if path in graph.sites
            for part, value in graph.sites[path].outputs.items()
        }
        return replace(
            graph, parameters={**graph.parameters, **parameters}, outputs={**read, **graph.outputs}
        )

    def _with_objective(self) -> ModelSpec:
        return with_dpo(self.spec, self.settings(), self.dpo_beta) if self.dpo_beta else self.spec

    def plain(self) -> Model:
        """As the language model that it is, if it is being tuned on preferences."""
        return self.model_copy(update={"dpo_beta": None})

    def with_head(self, task: Task) -> Model:
        """Its body under that task's head, whose classes, if it has any, are yet to be told."""
        spec = with_head(
            without_feeds(for_pairs(self.spec, pairs=False), find_task(self.task)), task
        )
        sizes = {name: size for name, size in self.sizes.items() if name != "classes"}
        if "classes" in mentioned(spec.model_dump()):
            sizes["classes"] = None
        changes = {"spec": spec, "task": task.name, "sizes": sizes, "labels": None}
        return self.model_copy(update=changes)

    def for_pairs(self, *, pairs: bool) -> Model:
        """Ready for rows of two texts, or of one. The weights are the same."""
        return self.model_copy(update={"spec": for_pairs(self.spec, pairs=pairs)})

    def with_labels(self, labels: tuple[str, ...] | None) -> Model:
        """With a class for each. None is for classes that only a run can tell."""
        sizes = {**self.sizes, "classes": len(labels) if labels else None}
        return self.model_copy(update={"sizes": sizes, "labels": labels})

    @property
    def has_head(self) -> bool:
        """Whether its last layers are a task's own, and no part of what was pretrained."""
        return "classes" in self.sizes or bool(find_task(self.task).head)

    @property
    def columns(self) -> dict[str, str]:
        """The data column that feeds each input."""
        return {name: given.column or name for name, given in self._with_objective().inputs.items()}

    def completed(self, known: Weights, seed: int) -> Weights:
        """Every variable: from `known` where it is there, and otherwise newly drawn."""
        variables = self.graph(training=True).variables
        return {n: known[n] if n in known else v.initial(n, seed) for n, v in variables.items()}

    def parameter_counts(self) -> dict[str, int]:
        """As metrics."""
        graph = self.graph(training=True)
        sizes = {name: int(v.value.type.size) for name, v in graph.parameters.items()}
        counts = {"model/parameters": sum(sizes.values())}
        if len(graph.trainable) < len(sizes):
            counts["trainable/parameters"] = sum(sizes[name] for name in graph.trainable)
        return counts

    def settings(self) -> dict[str, Any]:
        return settings_of(self.spec, self.sizes)

    def ties(self) -> dict[str, str]:
        """The names that stand for another parameter."""
        return {name: to for name, to in resolve(self.spec.tie, self.settings()).items() if to}

    @property
    def longest_context(self) -> int | None:
        """The most tokens that it takes at once, if it has a `context` setting."""
        return resolve(self.spec.settings.get("context"), self.spec.settings)

    @property
    def context(self) -> int | None:
        """The most tokens that it is given at once, unless a step asks for another number."""
        return (self.module and self.module.window) or self.longest_context

    def trained_with(self, context: int | None) -> Model:
        """A torch module need not say how many tokens it takes, so it keeps those of training."""
        if not (self.module and context):
            return self
        return self.model_copy(
            update={"module": self.module.model_copy(update={"window": context})}
        )

    def code(self) -> str:
        graphs = _fingerprints(self) if user_ops() else _remembered(self.model_dump_json())
        return graphs + (source_digest(self.module.targets) if self.module else "")

    def libraries(self) -> list[str]:
        return packages_used(self.module.targets) if self.module else []


def assumed_size(name: str, tokenizer: Tokenizer | None) -> int:
    """A likely `vocab` or `classes`, for as long as only a run can tell."""
    return ((tokenizer and tokenizer.expected_vocab) or 1024) if name == "vocab" else 2


def keeps_half(precision: Precision) -> bool:
    """Whether training holds frozen weights as they are stored.

    In float32 the backward pass would keep a widened copy of each, beside the stored one.
    """
    return precision == "bf16"


def _fingerprints(model: Model) -> str:
    return "".join(fingerprint(model.graph(training=mode)) for mode in (False, True))


@lru_cache(maxsize=256)
def _remembered(model: str) -> str:
    return _fingerprints(Model.model_validate_json(model))
