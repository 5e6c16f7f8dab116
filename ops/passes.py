"""From a traced graph to the flat list of nodes that a backend runs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from plait.ops.graph import Block, Call, Graph, Node, nodes
from plait.ops.narrowing import narrow_sources
from plait.ops.sizes import symbols
from plait.ops.value import Value

Fuse: TypeAlias = Callable[[Call], Node | None]
"""Gives a node, with outputs of its own, to run instead of a call; or None to expand the call."""


def lower(graph: Graph, fuse: Fuse = lambda call: None) -> Graph:
    """Expand or fuse every call, then merge equal nodes and drop dead ones."""
    block = lower_block(Block((), graph.body, graph.results), fuse)
    graph, block = narrow_sources(graph, block)
    results = iter(block.results)
    return replace(
        graph,
        body=block.body,
        outputs={name: next(results) for name in graph.outputs},
        updates={name: next(results) for name in graph.updates},
        checks=tuple(
            replace(check, holds=next(results), details=tuple(next(results) for _ in check.details))
            for check in graph.checks
        ),
    )


def select(graph: Graph, outputs: Iterable[str]) -> Graph:
    """The graph for some of its outputs, with only the inputs and checks that bear on them."""
    kept = {name: graph.outputs[name] for name in outputs}
    live = live_nodes(list(nodes(graph.body)), [*kept.values(), *graph.updates.values()])
    needed = {*kept.values(), *(value for node in live for value in node.inputs)}
    sized = {name for node in live for name in _sizes_read(node)}
    unbound = {name for value in graph.inputs.values() for name in symbols(*value.shape)}
    # An input is also needed if nothing else tells a size, as when noise is shaped like it.
    for value in sorted(graph.inputs.values(), key=lambda value: value not in needed):
        if value in needed or symbols(*value.shape) & unbound & sized:
            needed.add(value)
            unbound -= symbols(*value.shape)
    absent = set(graph.inputs.values()) - needed
    for node in nodes(graph.body):
        if absent.intersection(node.inputs) or (unbound and unbound & _sizes_read(node)):
            absent.update(node.outputs)
    return replace(
        graph,
        inputs={name: value for name, value in graph.inputs.items() if value in needed},
        outputs=kept,
        checks=tuple(check for check in graph.checks if check.holds not in absent),
    )


def _sizes_read(node: Node) -> set[str]:
    attributes = (a for part in nodes([node], in_loops=True) for a in part.attributes.values())
    return symbols(*(size for a in attributes for size in (a if isinstance(a, tuple) else [a])))


def lower_block(block: Block, fuse: Fuse = lambda call: None) -> Block:
    flat: list[Node] = []
    renamed: dict[Value, Value] = {}
    seen: dict[tuple[object, ...], Node] = {}

    def current(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    def emit(node: Node) -> None:
        loops = {key: lower_block(inner, fuse) for key, inner in node.blocks.items()}
        node = replace(node, inputs=current(node.inputs), attributes={**node.attributes, **loops})
        if not node.random:
            twin = seen.setdefault((node.operation, node.inputs, _attributes(node)), node)
            if twin is not node:
                renamed.update(zip(node.outputs, twin.outputs, strict=True))
                return
        flat.append(node)

    def walk(body: Iterable[Node | Call]) -> None:
        for item in body:
            if isinstance(item, Node):
                emit(item)
                continue
            # A fused call is expanded too, for its checks and state. The rest of it is then dead.
            walk(item.body)
            if fused := fuse(item):
                emit(fused)
                renamed.update(zip(item.outputs, current(fused.outputs), strict=True))

    walk(block.body)
    results = current(block.results)
    return Block(block.arguments, tuple(live_nodes(flat, results)), results)


def live_nodes(flat: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """Those that the results need, in order."""
    live = set(results)
    kept = []
    for node in reversed(flat):
        if live.intersection(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def canonical(block: Block) -> str:
    """The same text for blocks that compute the same function of their arguments, in order."""
    return repr(_describe(block))


def _attributes(node: Node) -> str:
    # As text, so that 0.0, -0.0 and False are told apart, and NaN equals itself.
    return repr([(key, _describe(value)) for key, value in sorted(node.attributes.items())])


def _describe(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
    if not isinstance(value, Block):
        return value
    made = (output for node in nodes(value.body) for output in node.outputs)
    number = {v: i for i, v in enumerate((*value.arguments, *made))}
    steps = [
        (node.operation.name, [number[v] for v in node.inputs], _attributes(node))
        for node in nodes(value.body)
    ]
    return [v.type for v in value.arguments], steps, [number[v] for v in value.results]
