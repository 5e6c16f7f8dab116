"""Evaluates a graph a layer at a time, with one compiled program for all equal layers.

A scan would copy each layer's weights on every call, which is most of what generating costs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from plait.backends.interpreter import Frame, Instruction, Routine, instruction
from plait.backends.jax.kernels import LOWERINGS
from plait.backends.jax.stacks import Member, taken
from plait.backends.layers import LayerSpan, hoisted_spans
from plait.ops.graph import Graph, nodes


@jax.tree_util.register_static
class _Sizes(tuple[tuple[str, int], ...]):
    """A frame's sizes, as an argument that JAX compiles for."""


def in_pieces(lowered: Graph, stage: Callable[..., Callable[..., Any]]) -> Routine | None:
    """A routine from the graph's sources to its results, if any layers are equal."""
    spans = hoisted_spans(nodes(lowered.body), lowered.results, lowered.layers)
    layers = [span.structure for span in spans if span.layer]
    if len(set(layers)) == len(layers):
        return None
    # Each piece makes its own scalars, which XLA can then fold.
    scalars = {n.outputs[0]: n for n in nodes(lowered.body) if n.operation.name == "scalar"}
    staged: dict[Hashable, Callable[..., Any]] = {}
    steps = []
    for span in spans:
        piece = replace(
            span,
            body=(*(scalars[value] for value in span.arguments if value in scalars), *span.body),
            arguments=tuple(value for value in span.arguments if value not in scalars),
        )
        if piece.structure not in staged:
            staged[piece.structure] = _staged(piece, stage)
        steps.append(Instruction(staged[piece.structure], piece.arguments, piece.results))
    return Routine(tuple(lowered.sources.values()), steps, lowered.results)


def _staged(span: LayerSpan, stage: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    routine = Routine(span.arguments, [instruction(n, LOWERINGS) for n in span.body], span.results)

    @stage
    def piece(sizes: _Sizes, key: Array, arguments: Sequence[Array | Member]) -> Any:
        frame = Frame(dict(sizes), key=key)
        results = routine(frame, *map(taken, arguments))
        return frame.key, results

    def call(frame: Frame, *arguments: Array | Member) -> Any:
        frame.key, results = piece(_Sizes(frame.sizes.items()), frame.key, arguments)
        return results

    return call
