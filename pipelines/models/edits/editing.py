"""What all edit steps share: the edit is made on the type, and the weights then follow it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from plait.errors import InputError, suggest
from plait.ops.graph import Graph
from plait.ops.lazy import Weights
from plait.ops.patterns import matches
from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context, Setting
from plait.pipelines.models.edits.rewrites import Edit
from plait.pipelines.models.folder import weights_of, write_model
from plait.pipelines.models.model import Model
from plait.pipelines.models.tensors import listed
from plait.pipelines.step import Step

Patterns: TypeAlias = str | tuple[str, ...]


class Edited(NamedTuple):
    """A model after an edit, and the nodes or parameters that the edit touched."""

    model: Model
    touched: Sequence[str]


class EditStep(Step):
    """A step that makes a model of another, by changing its type and then its weights."""

    def edit(self, model: Model) -> Edited:
        raise NotImplementedError

    def weights(self, before: Model, after: Model, arrays: Weights) -> Weights:
        """The old weights, changed. Those that are new are drawn, and those not needed dropped."""
        return arrays

    def check(self, setting: Setting, model: Model) -> Model:
        return checked(self.edit(model).model)

    def run(self, context: Context, model: Artifact[Model]) -> Model:
        edited = self.edit(model.type)
        arrays = self.weights(model.type, edited.model, weights_of(model))
        return store(context, model, edited, arrays)


def checked(model: Model) -> Model:
    """The model as a new start for training, once its graphs are known to build."""
    model.graph()
    present = model.graph(training=True).parameters
    frozen = tuple(name for name in present if name in model.frozen)
    return model.model_copy(update={"frozen": frozen, "updates": 0, "continues": False})


def store(context: Context, before: Artifact[Model], edited: Edited, arrays: Weights) -> Model:
    model = checked(edited.model)
    # A parameter that is no longer tied starts as the one that it stood for.
    untied = {name: arrays[to] for name, to in before.type.ties().items() if to in arrays}
    write_model(context.output, model, model.completed(untied | arrays, context.seed), before.path)
    context.report(model.parameter_counts())
    context.attachment("touched.txt").write_text("".join(f"{name}\n" for name in edited.touched))
    context.note(f"touched {listed(edited.touched, 3) or 'nothing'}")
    return model


def require_nodes(model: Model) -> None:
    if model.module:
        raise InputError(
            f"cannot edit the torch module {model.module.name}, as its layers are no nodes",
            hint="change it in its own code; model.freeze does work, and pipeline=fine_tune "
            "trains every weight",
        )


def with_edit(model: Model, edit: Edit, frozen: Iterable[str] = ()) -> Model:
    require_nodes(model)
    changes: dict[str, Any] = {"edits": (*model.edits, edit), "frozen": (*model.frozen, *frozen)}
    return model.model_copy(update=changes)


def without_ties(model: Model, names: Iterable[str]) -> Model:
    gone = set(names)
    tie = {name: to for name, to in model.spec.tie.items() if name not in gone}
    return model.model_copy(update={"spec": model.spec.model_copy(update={"tie": tie})})


def as_tuple(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else patterns


def nodes_at(patterns: Patterns, graph: Graph) -> tuple[str, ...]:
    """The nodes that the patterns name themselves, not those inside them."""
    if not as_tuple(patterns):
        raise InputError("needs at least one pattern")
    for pattern in as_tuple(patterns):
        if not any(matches(pattern, path) for path in graph.sites):
            hint = suggest(pattern, graph.sites) or f"nodes look like {listed([*graph.sites], 6)}"
            raise InputError(f"the pattern {pattern!r} matches no node", hint=hint)
    return tuple(path for path in graph.sites if any(matches(p, path) for p in as_tuple(patterns)))
