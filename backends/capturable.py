"""Which updates a CUDA graph can hold: those in which the host has no part."""

from __future__ import annotations

from collections.abc import Iterator

from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.graph import nodes
from plait.ops.module_call import module_in
from plait.ops.update import Update

# A product's gradient looks for zeros, and a solver may work on the host.
_WAITS = ("prod", "solve")


def refuse_uncapturable(traits: Traits, update: Update, workers: int, *, recompute: bool) -> None:
    if obstacle := next(_obstacles(traits, update, workers, recompute), None):
        message = f"a CUDA graph cannot hold {obstacle}"
        raise InputError(message, place="backend.cuda_graph", hint="set it to false")


def _obstacles(traits: Traits, update: Update, workers: int, recompute: bool) -> Iterator[str]:
    if workers > 1:
        yield "the update of several workers"
    if recompute:
        yield "activation checkpointing"
    if module := module_in(update.measured):
        yield f"the torch module {module.name}"
    if update.search:
        yield "a line search"
    if update.graph.random:
        yield "an optimizer that draws random numbers"
    model, rules = traits.lower(update.measured), traits.lower(update.graph)
    outside_loops = set(nodes(model.body))
    for node in nodes((*model.body, *rules.body), in_loops=True):
        name = node.operation.name
        if traits.eager_only(node) or name in _WAITS:
            yield f"{node.origin}, whose {name} waits for the device"
        if name == "table" and node not in outside_loops:
            yield f"{node.origin}, which copies a table from the host in a loop or an optimizer"
        if node.random and node not in outside_loops:
            yield f"{node.origin}, which draws random numbers in a loop"
