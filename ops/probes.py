"""Adds to a graph the nodes that summarise its values: for norms, and to find what is not finite.

A summary is three numbers: the sum of the squares, the least element and the greatest. The first is
NaN just if an element is. It may overflow, so the other two tell whether any element is infinite.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait.ops import tensor as T
from plait.ops.fused_head import FUSED_HEAD
from plait.ops.graph import Call, Graph, Node, Origin, Variable, calls, flatten, nodes
from plait.ops.module_call import MODULE
from plait.ops.passes import live_nodes
from plait.ops.patterns import prefixes
from plait.ops.tracing import Tracer, tracer
from plait.ops.types import TensorType, is_complex, is_float
from plait.ops.value import Value

SUMMARIES = "probes.summaries"
"""The output that has a row for each value."""


class Probe(NamedTuple):
    """One output of a named node, or one call of a torch module's submodule."""

    origin: Origin
    number: int
    """Of the value, which several nodes may give. Those of submodules count down from -1."""
    is_layer: bool
    """Whether the node reads weights, or is one of several repeated blocks."""
    may_mask: bool
    """Whether it may write -inf on purpose."""
    reads: tuple[int, ...] = ()
    """The numbers of its inputs."""


def probes_of(graph: Graph) -> dict[Probe, Value]:
    """Of all that the results need, in the order of computing, and each node before its parent."""
    live = live_nodes(list(nodes(graph.body)), graph.results)
    makers = {value: node for node in live for value in node.outputs}
    numbers = {value: number for number, value in enumerate(makers)}
    weights = {variable.value for variable in graph.parameters.values()}
    readers = (node for node in live if node.operation is not MODULE and weights & {*node.inputs})
    layers = {*graph.layers, *(node.origin.path for node in readers)}
    masking = {node.origin.path for node in live if _is_minus_infinity(node)}
    found = {}
    for path, site in graph.sites.items():
        reads = tuple(numbers[x] for x in flatten(site.inputs).values() if x in numbers)
        for value in filter(_can_summarise, site.outputs.values()):
            # Some only pass their input on, as a dropout of 0 does.
            if value in makers and path in prefixes(makers[value].origin.path):
                origin = replace(makers[value].origin, path=path, op=site.op)
                probe = Probe(origin, numbers[value], path in layers, path in masking, reads)
                found[probe] = value
    return dict(sorted(found.items(), key=lambda item: (item[0].number, -len(item[0].origin.path))))


def fused_away(graph: Graph) -> set[Value]:
    """The logits of a graph that has been through `fuse_heads`, and their parts. None is made."""
    flat, found = list(nodes(graph.body)), set[Value]()
    for call in (call for call in calls(graph.body) if call.op == FUSED_HEAD):
        loss = next(calls(call.body))
        for_loss, for_head = (set(live_nodes(flat, c.tensors.values())) for c in (loss, call))
        found |= {value for node in for_loss - for_head for value in node.outputs}
    return found


def with_summaries(graph: Graph, values: Sequence[Value]) -> Graph:
    """Each is summarised as soon as it is made, so that none is kept for longer than it was.

    The graph keeps its own outputs, and with them its random draws.
    """
    if not values:
        return graph
    rows: dict[Value, Value] = {}
    wanted = set(values)

    def probed(body: Iterable[Node | Call]) -> Iterator[Node | Call]:
        for item in body:
            # After the outermost call that gives it, which a kernel may yet replace.
            own = [x for x in dict.fromkeys(item.outputs) if x in wanted and x not in rows]
            added: list[Node | Call] = []
            with tracer().within(body=added, origin=item.origin):
                rows.update({value: _summary(value) for value in own})
            yield replace(item, body=tuple(probed(item.body))) if isinstance(item, Call) else item
            yield from added

    with _tracer_for(values).active() as recording:
        body = tuple(probed(graph.body))
        outputs = {**graph.outputs, SUMMARIES: T.stack([rows[value] for value in values])}
    return replace(graph, body=(*body, *recording.body), outputs=outputs)


def summarising(variables: Mapping[str, Variable]) -> Graph:
    """A graph that takes arrays like those of the variables that are floats, by their names."""
    floats = {name: v for name, v in variables.items() if _can_summarise(v.value)}
    with _tracer_for([v.value for v in floats.values()]).active() as recording:
        given = [recording.input(n, TensorType(v.dtype, v.value.shape)) for n, v in floats.items()]
        return recording.finish({SUMMARIES: T.stack([_summary(value) for value in given])})


def _summary(x: Value) -> Value:
    x = T.full_precision(T.stack([T.real(x), T.imag(x)]) if is_complex(x.dtype) else x)
    return T.stack([(x * x).sum(), x.min(), x.max()]).to(tracer().float)


def _tracer_for(values: Iterable[Value]) -> Tracer:
    return Tracer(precision="fp64" if any(x.dtype == "float64" for x in values) else "fp32")


def _can_summarise(value: Value) -> bool:
    return (is_float(value.dtype) or is_complex(value.dtype)) and 0 not in value.shape


def _is_minus_infinity(node: Node) -> bool:
    constant = node.attributes.get("value")
    return isinstance(constant, float | np.ndarray) and bool(np.any(constant == -np.inf))
