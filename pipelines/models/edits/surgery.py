"""The step that inserts, replaces or removes a part of a model's graph."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import model_validator

from plait.errors import InputError
from plait.ops.graph import Site, flatten
from plait.ops.lazy import Weights
from plait.ops.patterns import covers
from plait.ops.sizes import show
from plait.ops.spec import Name
from plait.pipelines.models.edits.editing import (
    Edited,
    EditStep,
    Patterns,
    nodes_at,
    with_edit,
    without_ties,
)
from plait.pipelines.models.edits.rewrites import Edit, Removal, Splice
from plait.pipelines.models.model import Model
from plait.pipelines.step import step


@step("model.surgery")
class Surgery(EditStep):
    """Change the graph at the nodes that `at` matches. All other weights are kept."""

    action: Literal["insert", "replace", "remove"]
    at: Patterns
    graph: str | dict[str, Any] | None = None
    """The new part: an op or definition by name, `{op, config}`, or an inline definition."""
    position: Literal["after", "before"] = "after"
    name: Name = "new"
    """The new part's path is that of the node, and then this."""

    @model_validator(mode="after")
    def _fits_the_action(self) -> Surgery:
        if (self.graph is None) != (self.action == "remove"):
            raise ValueError("insert and replace need a graph, and remove takes none")
        if self.position == "before" and self.action != "insert":
            raise ValueError("only insert has a position")
        return self

    def edit(self, model: Model) -> Edited:
        graph = model.graph()
        paths = nodes_at(self.at, graph)
        edit: Edit
        if self.action == "remove":
            edit = Removal(targets={path: _joinable(graph.sites[path]) for path in paths})
        else:
            position = self.position if self.action == "insert" else "instead"
            edit = Splice(targets=paths, position=position, name=self.name, graph=self.graph)
        if self.action == "insert":
            if taken := [path for path in paths if f"{path}.{self.name}" in graph.sites]:
                raise InputError(f"{taken[0]} already has a {self.name}", hint="set another name")
            return Edited(with_edit(model, edit), paths)
        ties = model.ties().items()
        broken = [a for a, b in ties if any(covers(path, n) for path in paths for n in (a, b))]
        frozen = tuple(n for n in model.frozen if not any(covers(path, n) for path in paths))
        model = without_ties(model, broken).model_copy(update={"frozen": frozen})
        return Edited(with_edit(model, edit), paths)

    def weights(self, before: Model, after: Model, arrays: Weights) -> Weights:
        """What is put in starts afresh, even under the names of a part that it replaces."""
        gone = nodes_at(self.at, before.graph()) if self.action == "replace" else ()
        arrays = arrays | {name: arrays[to] for name, to in before.ties().items()}
        return {n: array for n, array in arrays.items() if not any(covers(p, n) for p in gone)}


def _joinable(site: Site) -> tuple[str, ...]:
    inputs = [value.shape for value in flatten(site.inputs).values()]
    outputs = [value.shape for value in site.outputs.values()]
    if inputs[: len(outputs)] != outputs:
        given, made = (", ".join(map(show, shapes)) or "nothing" for shapes in (inputs, outputs))
        raise InputError(f"cannot remove {site.path}, which turns {given} into {made}")
    return tuple(site.outputs)
