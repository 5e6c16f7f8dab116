"""Steps for training a small part of a model: freezing, LoRA and bottleneck adapters."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt

from plait.errors import InputError
from plait.ops.graph import Graph, calls
from plait.ops.lazy import Derived, Weight, Weights, wide_dtype, widened
from plait.ops.patterns import covered, covers
from plait.ops.spec import Name
from plait.pipelines.models.edits.editing import (
    Edited,
    EditStep,
    Patterns,
    as_tuple,
    nodes_at,
    require_nodes,
    with_edit,
    without_ties,
)
from plait.pipelines.models.edits.rewrites import LORA_A, LORA_B, Bottleneck, LowRank
from plait.pipelines.models.heads import POOLER, head_nodes
from plait.pipelines.models.model import Model
from plait.pipelines.step import step

_LINEAR = ("projection.linear", "projection.fused_qkv")
_QUERIES_AND_VALUES = ("q", "v", "query", "value", "q_proj", "v_proj")


@step("model.freeze")
class Freeze(EditStep):
    """Make the matching parameters untrainable, or with `frozen: false` trainable again."""

    seeded = False

    pattern: Patterns = "**"
    exceptions: Patterns = Field((), alias="except")
    frozen: bool = True

    def edit(self, model: Model) -> Edited:
        spared = _parameters_at(self.exceptions, model)
        chosen = [name for name in _parameters_at(self.pattern, model) if name not in spared]
        others = [name for name in model.frozen if name not in chosen]
        frozen = (*others, *(chosen if self.frozen else ()))
        return Edited(model.model_copy(update={"frozen": frozen}), chosen)


class Tuning(EditStep):
    """An edit that adds parameters to train, and freezes the old ones."""

    also_train: Patterns | None = None
    """The old parameters that are not frozen. By default a task's head, and nothing else."""

    def to_freeze(self, model: Model) -> list[str]:
        trainable = model.graph(training=True).trainable
        if self.also_train is not None:
            spared = _parameters_at(self.also_train, model)
            return [name for name in trainable if name not in spared]
        heads = {POOLER, *head_nodes(model.spec)} if model.has_head else set()
        return [name for name in trainable if not any(covers(head, name) for head in heads)]


@step("model.adapter")
class Adapter(Tuning):
    """Add a residual bottleneck after each node that `at` matches, and freeze the rest."""

    at: Patterns
    reduction: PositiveInt = 16
    activation: str = "relu"
    name: Name = "adapter"

    def edit(self, model: Model) -> Edited:
        targets = nodes_at(self.at, model.graph())
        op = self.activation if "." in self.activation else f"activation.{self.activation}"
        edit = Bottleneck(targets=targets, name=self.name, reduction=self.reduction, activation=op)
        return Edited(with_edit(model, edit, self.to_freeze(model)), edit.targets)


@step("model.lora")
class Lora(Tuning):
    """Add a low-rank update to linear layers and freeze the rest, or merge those already added."""

    targets: Patterns | None = None
    """By default the query and value projections, also where they are parts of a fused one."""
    rank: PositiveInt = 8
    alpha: PositiveFloat | None = None
    dropout: float = Field(0.0, ge=0, lt=1)
    merge: bool = False

    def edit(self, model: Model) -> Edited:
        require_nodes(model)
        if self.merge:
            if other := self.model_fields_set - {"merge"}:
                raise InputError(f"{min(other)} has no meaning with merge", hint="leave it out")
            return merged_model(model)
        graph = model.graph(training=True)
        targets = self._targets(graph)
        adapted = [path for edit in low_rank_edits(model) for path in edit.targets]
        if again := [path for path in adapted if path in targets]:
            raise InputError(f"{again[0]} has a LoRA already", hint="merge that one first")
        own = [name for name in graph.trainable if name.rpartition(".")[0] in targets]
        edit = LowRank(
            targets=targets,
            rank=self.rank,
            alpha=self.alpha or 2 * self.rank,
            dropout=self.dropout,
            froze=tuple(dict.fromkeys([*self.to_freeze(model), *own])),
        )
        return Edited(with_edit(model, edit, edit.froze), list(targets))

    def weights(self, before: Model, after: Model, arrays: Weights) -> Weights:
        return merged_arrays(before, arrays) if self.merge else arrays

    def _targets(self, graph: Graph) -> dict[str, tuple[str, ...]]:
        outputs = {
            f"{path}.{part}" if part else path: (path, part)
            for path, site in graph.sites.items()
            if site.op in _LINEAR and not path.endswith((LORA_A, LORA_B))
            for part in site.outputs
        }
        if self.targets is not None:
            chosen = covered(self.targets, outputs)
        else:
            chosen = [name for name in outputs if name.split(".")[-1] in _QUERIES_AND_VALUES]
        if not chosen:
            raise InputError("finds no query or value projection", hint="name the `targets`")
        parts: dict[str, tuple[str, ...]] = {}
        for path, part in map(outputs.__getitem__, chosen):
            parts[path] = (*parts.get(path, ()), part)
        whole = {path for path in parts if len(parts[path]) == len(graph.sites[path].outputs)}
        return {path: () if path in whole else parts[path] for path in parts}


class Factors(NamedTuple):
    """The LoRA of one whole layer, whose weight it changes by `scale * b @ a`."""

    path: str
    a: NDArray[Any]
    b: NDArray[Any]
    scale: float


def low_rank_edits(model: Model) -> list[LowRank]:
    return [edit for edit in model.edits if isinstance(edit, LowRank)]


def factors(model: Model, arrays: Weights) -> Iterator[Factors]:
    """Adapters on parts of a fused layer become one of their summed rank, with B in blocks."""
    sites = model.graph().sites
    for edit in low_rank_edits(model):
        for path, parts in edit.targets.items():
            scopes = {part: f"{path}.{part}" for part in parts} or {"": path}
            if not all(f"{scope}.{LORA_A}.weight" in arrays for scope in scopes.values()):
                continue  # Surgery has taken the layer out since.
            a = np.concatenate([widened(arrays[f"{s}.{LORA_A}.weight"]) for s in scopes.values()])
            rows = []
            for part, output in sites[path].outputs.items() if parts else ():
                rows.append(np.zeros((int(output.shape[-1]), len(a)), a.dtype))
                if part in parts:
                    start = parts.index(part) * edit.rank
                    block = arrays[f"{path}.{part}.{LORA_B}.weight"]
                    rows[-1][:, start : start + edit.rank] = block
            b = np.concatenate(rows) if parts else widened(arrays[f"{path}.{LORA_B}.weight"])
            yield Factors(path, a, b, edit.alpha / edit.rank)


def merged_model(model: Model) -> Edited:
    """The model without its LoRA. An adapted layer that was tied gets a weight of its own."""
    if not (edits := low_rank_edits(model)):
        raise InputError("the model has no LoRA to merge")
    paths = [path for edit in edits for path in edit.targets]
    for index, edit in enumerate(model.edits):
        earlier = {path for other in model.edits[:index] for path in other.targets}
        if isinstance(edit, LowRank) and (wrapped := earlier & edit.targets.keys()):
            raise InputError(f"cannot merge into {min(wrapped)}, which an earlier edit changed")
    weights, thawed = {f"{path}.weight" for path in paths}, {n for e in edits for n in e.froze}
    model = without_ties(model, [name for name, to in model.ties().items() if {name, to} & weights])
    changes = {
        "edits": tuple(edit for edit in model.edits if not isinstance(edit, LowRank)),
        "frozen": tuple(name for name in model.frozen if name not in thawed),
    }
    model = model.model_copy(update=changes)
    _refuse_shared(model.graph(), paths)
    return Edited(model, paths)


def merged_arrays(model: Model, arrays: Weights) -> Weights:
    merged = arrays | {name: arrays[to] for name, to in model.ties().items()}
    for lora in factors(model, arrays):
        weight = merged[name := f"{lora.path}.weight"]
        merged[name] = Derived(weight.shape, wide_dtype(weight), partial(_merged, weight, lora))
    return merged


def _merged(weight: Weight, lora: Factors) -> NDArray[Any]:
    return widened(weight) + lora.scale * (lora.b @ lora.a)


def _refuse_shared(graph: Graph, paths: list[str]) -> None:
    owners = {variable.value: name for name, variable in graph.parameters.items()}
    for call in calls(graph.body):
        owner = owners.get(call.tensors["weight"], "") if call.op == _LINEAR[0] else ""
        users = {call.origin.path, owner.removesuffix(".weight")}
        if owner and len(users) > 1 and users.intersection(paths):
            raise InputError(f"cannot merge into {owner}, which several layers share")


def _parameters_at(patterns: Patterns, model: Model) -> list[str]:
    """A tied parameter answers to either of its names."""
    owners = {name: name for name in model.graph(training=True).parameters} | model.ties()
    return list(dict.fromkeys(owners[name] for name in covered(as_tuple(patterns), owners)))
