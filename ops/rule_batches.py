"""Sorts an update's weights into batches that one call of their rule can move together."""

from __future__ import annotations

from dataclasses import dataclass

from plait.ops.graph import Block, Graph
from plait.ops.passes import canonical, lower
from plait.ops.sizes import evaluate
from plait.ops.update import Update, for_one_weight

SHARED = ("lr", "gradient_scale")
"""The first inputs of a batch's graph, which are the same for all weights."""


@dataclass(frozen=True)
class RuleBatch:
    """Weights whose rules compute the same function of arrays of the same types."""

    lowered: Graph
    """That of the first weight."""
    reads: list[tuple[str, ...]]
    """For each weight, its own names for the graph's sources that are not `SHARED`."""
    writes: list[tuple[str, ...]]
    """For each weight, its own names for the new weight and the new state."""


def rule_batches(update: Update, most_elements: int) -> list[RuleBatch]:
    """A weight that has more than `most_elements` is a batch by itself."""
    batches: list[RuleBatch] = []
    filling: dict[str, RuleBatch] = {}
    for name in update.rules:
        graph = lower(for_one_weight(update, name))
        kind = canonical(Block(tuple(graph.sources.values()), graph.body, graph.results))
        elements = evaluate(graph.inputs[name].type.size, {})
        batch = filling.get(kind)
        if batch is None or (len(batch.reads) + 1) * elements > most_elements:
            batch = filling[kind] = RuleBatch(graph, [], [])
            batches.append(batch)
        batch.reads.append(tuple(graph.sources)[len(SHARED) :])
        batch.writes.append((*graph.outputs, *graph.updates))
    return batches
