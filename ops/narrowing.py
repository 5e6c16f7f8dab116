"""Lets a parameter stay in half precision on the device, to be widened where it is used.

Widening is exact, so a graph gives the same numbers either way.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from plait.ops.graph import Block, Graph, Node, Origin, nodes
from plait.ops.lazy import Weight, is_half
from plait.ops.primitives.declaration import Costed
from plait.ops.primitives.movement import TAKE
from plait.ops.primitives.sources import CAST
from plait.ops.types import DType, TensorType
from plait.ops.value import Value


def held_as(graph: Graph, dtypes: Mapping[str, str]) -> Graph:
    """Ask for parameters to be held in these types. Any but half precision takes that back."""
    parameters = dict(graph.parameters)
    for name in parameters.keys() & dtypes.keys():
        stored = cast("DType", dtypes[name]) if is_half(dtypes[name]) else None
        parameters[name] = replace(parameters[name], stored=stored)
    return replace(graph, parameters=parameters)


def held_as_stored(graph: Graph, weights: Mapping[str, Weight]) -> Graph:
    return held_as(graph, {name: weight.dtype.name for name, weight in weights.items()})


def narrow_sources(graph: Graph, block: Block) -> tuple[Graph, Block]:
    """The graph with its parameters in the types that it asks for, and its lowered `block`."""
    asked = {name: v for name, v in graph.parameters.items() if v.stored}
    if not asked:
        return graph, block
    held = {v.value: _retyped(v.value, v.dtype) for v in asked.values()}
    parameters = {n: replace(v, value=held[v.value], stored=None) for n, v in asked.items()}
    body: list[Node] = []
    renamed: dict[Value, Value] = {}

    def converted(value: Value, dtype: DType, user: Node | None) -> Value:
        if value.dtype == dtype:
            return value
        origin = user.origin if user else Origin()
        body.append(Node(CAST, (value,), {"dtype": dtype}, (_retyped(value, dtype),), origin))
        return body[-1].outputs[0]

    def current(value: Value, user: Node | None) -> Value:
        if value in held:
            return converted(held[value], value.dtype, user)
        return renamed.get(value, value)

    for node in nodes(block.body):
        source = held.get(node.inputs[0]) if node.inputs else None
        if source is not None and node.operation is CAST:
            renamed[node.outputs[0]] = converted(source, node.outputs[0].dtype, node)
        elif source is not None and node.operation is TAKE:  # Only the rows taken are widened.
            rows, index = _retyped(node.outputs[0], source.dtype), current(node.inputs[1], node)
            body.append(replace(node, inputs=(source, index), outputs=(rows,)))
            renamed[node.outputs[0]] = converted(rows, node.outputs[0].dtype, node)
        elif cast(Costed, node.operation).converts_inputs:
            others = (held[x] if x in held else current(x, node) for x in node.inputs[1:])
            body.append(replace(node, inputs=(current(node.inputs[0], node), *others)))
        else:
            inputs = tuple(current(value, node) for value in node.inputs)
            body.append(replace(node, inputs=inputs))
    results = tuple(current(value, None) for value in block.results)
    narrowed = replace(graph, parameters={**graph.parameters, **parameters})
    return narrowed, Block(block.arguments, tuple(body), results)


def _retyped(value: Value, dtype: DType) -> Value:
    return replace(value, type=TensorType(dtype, value.shape))
