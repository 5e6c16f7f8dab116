"""Cuts a lowered graph at its repeated layers: the units of sharding and of recomputation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from plait.ops.graph import Block, Node, Origin
from plait.ops.passes import canonical, live_nodes
from plait.ops.patterns import layer_of
from plait.ops.value import Value


@dataclass(frozen=True)
class LayerSpan:
    """Consecutive nodes that belong to one layer, or to none."""

    layer: str | None
    body: tuple[Node, ...]
    arguments: tuple[Value, ...]
    """What it reads and does not make."""
    private: frozenset[Value]
    """Those of its arguments that nothing else reads."""
    results: tuple[Value, ...]
    """What it makes for others."""

    @cached_property
    def structure(self) -> Hashable:
        """Equal for spans that compute the same function of their arguments, in order."""
        return canonical(Block(self.arguments, self.body, self.results))


def layer_spans(
    body: Iterable[Node], results: Sequence[Value], layers: Collection[str]
) -> list[LayerSpan]:
    """Where layers nest, the outermost counts."""
    grouped = groupby(body, lambda node: layer_of(node.origin.path, layers))
    runs = [(layer, tuple(run)) for layer, run in grouped]
    users: dict[Value, set[int]] = {value: {-1} for value in results}
    for index, (_, run) in enumerate(runs):
        for value in (value for node in run for value in node.inputs):
            users.setdefault(value, set()).add(index)
    found = []
    for index, (layer, run) in enumerate(runs):
        made = dict.fromkeys(value for node in run for value in node.outputs)
        read = tuple(dict.fromkeys(v for node in run for v in node.inputs if v not in made))
        private = frozenset(value for value in read if users[value] == {index})
        given = tuple(value for value in made if users.get(value, set()) - {index})
        found.append(LayerSpan(layer, run, read, private, given))
    return found


def hoisted_spans(
    body: Iterable[Node], results: Sequence[Value], layers: Collection[str]
) -> list[LayerSpan]:
    """The spans, with what layers have in common, such as a mask, made in front of them.

    Lowering merges equal nodes, so the first layer makes these for all, and is unlike the rest.
    """
    spans = layer_spans(body, results, layers)
    readers = Counter(value for span in spans if span.layer for value in span.arguments)
    ordered: list[Node] = []
    for _, adjacent in groupby(spans, lambda span: span.layer is None):
        run, common = list[Node](), set[Value]()
        for span in adjacent:
            run += span.body
            read = {value for node in span.body for value in node.inputs}
            # The next layer reads a layer's output. Only what is common has more readers.
            common.update(v for v in span.results if span.layer and v in read and readers[v] > 1)
        hoisted = dict.fromkeys(live_nodes(run, common))
        if any(node.random for node in hoisted):
            hoisted = {}
        ordered += [replace(node, origin=Origin()) for node in hoisted]
        ordered += [node for node in run if node not in hoisted]
    return layer_spans(ordered, results, layers)
