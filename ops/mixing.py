"""Finds what in a graph lets one place along an axis see another, or know which place it is.

Where nothing does, the graph can be run on part of the axis: on the newest tokens, or on a shard of
a weight. The test is on primitives, so it covers a user's ops too.
"""

from __future__ import annotations

import re
from collections.abc import Container
from typing import cast

from plait.ops.graph import Graph, Node, Origin, nodes
from plait.ops.passes import live_nodes
from plait.ops.primitives.declaration import Primitive
from plait.ops.sizes import Size, product
from plait.ops.value import Value


def mixer(graph: Graph, length: Size, trusted: Container[str]) -> Origin | None:
    """The first op that the outputs need and that works along `length`, unless it is `trusted`."""
    for node in live_nodes(list(nodes(graph.body)), graph.outputs.values()):
        if node.origin.path not in trusted and _mixes(node, length):
            return node.origin
    return None


def _mixes(node: Node, length: Size) -> bool:
    def mentions(thing: object) -> bool:
        return bool(re.search(rf"\b{length}\b", str(thing)))

    def axes(value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if mentions(size)]

    spanning = [value for value in (*node.inputs, *node.outputs) if axes(value)]
    if not spanning:
        return any(mentions(attribute) for attribute in node.attributes.values())
    if cast(Primitive, node.operation).hides_axes or not all(map(axes, node.outputs)):
        return True
    if any([value.shape[axis] for axis in axes(value)] != [length] for value in spanning):
        return True
    if node.operation.name == "reshape":
        return len({product(value.shape[: axes(value)[0]]) for value in spanning}) > 1
    return "dim" in node.attributes and node.attributes["dim"] in axes(node.inputs[0])
