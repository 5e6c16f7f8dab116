"""Digests of what graphs compute. They hash a canonical form, so Plait's own source has no say."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from plait.ops.graph import Block, Graph, Node, calls, nodes
from plait.ops.module_call import Builder
from plait.ops.passes import lower, lower_block
from plait.ops.sizes import Symbolic, canonical
from plait.ops.value import Value


def fingerprint(graph: Graph) -> str:
    """Of what the graph computes, and of how its variables start."""
    flat = lower(graph)
    variables = [
        [name, _form((v.init.value, v.init.std, v.init.bound)), v.trainable, v.constraint]
        for name, v in flat.variables.items()
    ]
    names = [list(flat.sources), list(flat.outputs), list(flat.updates)]
    # A state with no `merge` is never merged, so only a sum can differ from the mean.
    if summed := [name for name, v in flat.state.items() if v.merge == "sum"]:
        names.append(summed)
    block = Block(tuple(flat.sources.values()), flat.body, flat.results)
    return _digest([variables, names, _block_form(block)])


def op_fingerprints(graphs: Iterable[Graph], ops: Collection[str]) -> dict[str, str]:
    """For each of `ops` that the graphs call, a digest of what those calls expand to."""
    expansions: dict[str, set[str]] = {}
    for graph in graphs:
        for call in calls(graph.body, in_loops=True):
            if call.op in ops:
                block = lower_block(Block(tuple(call.tensors.values()), call.body, call.outputs))
                expansions.setdefault(call.op, set()).add(_digest(_block_form(block)))
    return {op: _digest(sorted(digests)) for op, digests in sorted(expansions.items())}


def _block_form(block: Block) -> list[Any]:
    """Values are numbered as they are first met."""
    numbers: dict[Value, int] = {}

    def numbered(values: Iterable[Value]) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    numbered(block.arguments)
    types = [[value.dtype, _form(value.shape)] for value in block.arguments]
    steps = [
        [node.operation.name, numbered(node.inputs), _attributes(node), numbered(node.outputs)]
        for node in nodes(block.body)
    ]
    return [types, steps, numbered(block.results)]


def _attributes(node: Node) -> dict[str, Any]:
    attributes = dict(node.attributes)
    if isinstance(table := attributes.get("value"), np.ndarray):
        # As the backends get it. NumPy's last bits of a float64 differ between processors.
        dtype = attributes["dtype"]
        attributes["value"] = table.astype("float32" if dtype == "bfloat16" else dtype)
    return {key: _form(value) for key, value in attributes.items()}


def _form(value: object) -> Any:
    match value:
        case np.generic():
            return _form(value.item())
        case None | bool() | int() | str():
            return value
        case float():
            return {"float": value.hex()}
        case complex():
            return {"complex": [value.real.hex(), value.imag.hex()]}
        case tuple() | list():
            return [_form(part) for part in value]
        case Symbolic():
            return {"size": canonical(value)}
        case np.ndarray():
            return {"array": [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]}
        case Builder():
            return {"module": value.digest}
        case Block():
            return {"block": _block_form(value)}
    raise AssertionError(f"a {type(value).__name__} has no canonical form")


def _digest(form: object) -> str:
    return hashlib.sha256(json.dumps(form, sort_keys=True).encode()).hexdigest()
