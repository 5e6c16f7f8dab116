"""Tells a model's hidden matrices from its embeddings and output head, by what the graph does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

from plait.ops.graph import Call, Graph, Node, nodes
from plait.ops.module_call import module_in
from plait.ops.primitives.declaration import Costed, nothing
from plait.ops.value import Value

_LOOKUPS = ("take", "take_along")


def hidden_matrices(model: Graph) -> set[str]:
    """The variables that multiply activations on their way to another layer.

    That leaves out tables that are looked up or added, even if they are tied to a layer, and the
    last layer before the outputs.
    """
    steps = list(_flattened(model.body))
    # What is made of variables and constants alone is still a weight: a transpose, say, or a cast.
    weights = {variable.value: {name} for name, variable in model.variables.items()}
    activations = set(model.inputs.values())
    for node in steps:
        if node.random or activations.intersection(node.inputs):
            activations.update(node.outputs)
        else:
            names = {name for value in node.inputs for name in weights.get(value, ())}
            weights.update(dict.fromkeys(node.outputs, names))

    module = module_in(model)
    hidden = set(module.interface.hidden_matrices if module else ())
    tables: set[str] = set()
    before_a_layer: set[Value] = set()
    for node in reversed(steps):
        name = node.operation.name
        factors = [weights.get(value, set()) for value in node.inputs]
        on_activations = node.outputs[0] in activations
        multiplies = cast(Costed, node.operation).matmul_flops is not nothing
        is_layer = multiplies and on_activations and any(factors)
        leads_on = bool(before_a_layer.intersection(node.outputs))
        if is_layer and leads_on:
            hidden.update(*factors)
        if is_layer or leads_on:
            before_a_layer.update(node.inputs)
        if name in _LOOKUPS and on_activations:
            tables |= factors[0]
    return hidden - tables


def _flattened(body: Iterable[Node | Call]) -> Iterator[Node]:
    """One pass of each loop, with a node that stands for handing each value in or out.

    After some passes, a carry may hold something of every input, and so may each output.
    """
    for node in nodes(body):
        if not node.blocks:
            yield node
            continue
        block = node.blocks["body"]
        for position, argument in enumerate(block.arguments):
            carried = position < node.attributes["carried"]
            given = node.inputs if carried else (node.inputs[position],)
            yield replace(node, inputs=given, outputs=(argument,), attributes={})
        yield from _flattened(block.body)
        yield replace(node, inputs=block.results, attributes={})
