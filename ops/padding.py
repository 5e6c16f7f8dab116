"""Finds an op through which the padding of a ragged axis reaches a graph's results.

A batch is padded to its longest row, so such a result depends on which rows share a batch. The test
is on primitives, so it covers a user's ops too. It trusts whatever a graph does with a mask: it
finds a mask that is left out, not one that is misused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from plait.ops.graph import Call, Graph, Node, Origin
from plait.ops.primitives.declaration import Primitive
from plait.ops.sizes import Size, symbols
from plait.ops.types import is_float
from plait.ops.value import Value

_COMPARISONS = ("equal", "less", "less_equal")


@dataclass(frozen=True)
class _Facts:
    """What is known of a value and the padding."""

    zero: bool = False
    """Its padding is zero, and so adds nothing to a sum."""
    masked: bool = False
    """It was made with a mask."""
    comparable: bool = False
    """It holds positions or a column as it was fed, so comparing it makes a mask."""
    length: bool = False
    """It was made with the padded length."""
    culprit: Origin | None = None
    """The first op through which padding has reached it."""


def padding_reader(
    graph: Graph, padding: Mapping[str, float], masks: Collection[str]
) -> Origin | None:
    """The op, if there is one. `padding` gives the value that pads each ragged input's axis 1."""
    ragged = {name: value for name, value in graph.inputs.items() if name in padding}
    flow = _Flow(symbols(*(value.shape[1] for value in ragged.values())))
    for name, value in ragged.items():
        zero = padding[name] == 0
        flow.facts[value] = _Facts(zero=zero, masked=name in masks, comparable=True)
    flow.follow(graph.body)
    return _first_culprit(map(flow.of, (*graph.outputs.values(), *graph.updates.values())))


class _Flow:
    """Carries the facts from a graph's inputs to its results."""

    def __init__(self, lengths: set[str]) -> None:
        self._lengths = lengths
        self.facts: dict[Value, _Facts] = {}

    def of(self, value: Value) -> _Facts:
        return self.facts.get(value, _Facts())

    def follow(self, body: Iterable[Node | Call]) -> None:
        for item in body:
            if isinstance(item, Node):
                results = (
                    self._loop(item) if item.blocks else [self._node(item)] * len(item.outputs)
                )
                self.facts.update(zip(item.outputs, results, strict=True))
                continue
            self.follow(item.body)
            if item.on_sequences:
                self._summarise(item)

    def _summarise(self, call: Call) -> None:
        """It indexes or sorts along the axis in ways that its primitives do not show are safe."""
        leaks = call.on_sequences == "attends" and self._attends_to_padding(call)
        culprit = _first_culprit(map(self.of, call.tensors.values()))
        facts = _Facts(culprit=culprit or (call.origin if leaks else None))
        self.facts.update(dict.fromkeys(call.outputs, facts))

    def _attends_to_padding(self, call: Call) -> bool:
        masked = "mask" in call.tensors and self.of(call.tensors["mask"]).masked
        return self._ragged(call.tensors["k"].shape[2]) and not (call.config["causal"] or masked)

    def _loop(self, node: Node) -> list[_Facts]:
        body, carried = node.blocks["body"], node.attributes["carried"]
        for position, (argument, value) in enumerate(zip(body.arguments, node.inputs, strict=True)):
            given = self.of(value)
            self.facts[argument] = replace(given, zero=given.zero and position >= carried)
        self.follow(body.body)
        results = [replace(self.of(value), zero=False) for value in body.results]
        if self._ragged(node.attributes.get("length", 0)):
            # The last carry has been through the padding's steps too.
            for position, facts in enumerate(results[:carried]):
                if not facts.masked:
                    results[position] = replace(facts, culprit=facts.culprit or node.origin)
        return results

    def _node(self, node: Node) -> _Facts:
        name, given = node.operation.name, [self.of(value) for value in node.inputs]
        if name == "iota":
            return _Facts(comparable=self._ragged(node.attributes["size"]))
        if name == "scalar":
            value = node.attributes["value"]
            length = self._ragged(value)
            # As a float, the padded length is what a mean divides by.
            divisor = length and is_float(node.outputs[0].dtype)
            return _Facts(zero=value == 0, length=length, culprit=node.origin if divisor else None)
        masked = any(facts.masked for facts in given)
        culprit = _first_culprit(given)
        if not culprit and not masked and self._reads_padding(node, given):
            culprit = node.origin
        if name in _COMPARISONS:
            masked |= any(facts.comparable for facts in given)
        elif name in ("take", "take_along") and self._ragged(*node.outputs[0].shape):
            # What a masked index looks up, or puts in another order, still has its padding.
            masked = given[0].masked
        elif name == "matmul" and self._ragged(node.inputs[0].shape[-1]):
            # Attention's mask has done its work. The padding's own queries are still there.
            masked = False
        integers = not is_float(node.outputs[0].dtype)
        keeps_values = integers or name in ("cast", "reshape", "permute", "broadcast", "slice")
        return _Facts(
            zero=cast(Primitive, node.operation).keeps_zero([facts.zero for facts in given]),
            masked=masked,
            comparable=keeps_values and any(facts.comparable for facts in given),
            length=any(facts.length for facts in given),
            culprit=culprit,
        )

    def _reads_padding(self, node: Node, given: Sequence[_Facts]) -> bool:
        name, attributes = node.operation.name, node.attributes
        if not node.inputs:
            return False
        shape = node.inputs[0].shape
        if "dims" in attributes:
            along = self._ragged(*(shape[dim] for dim in attributes["dims"]))
            return along and not (name == "sum" and given[0].zero)
        if name == "matmul":
            return self._ragged(shape[-1]) and not any(facts.zero for facts in given)
        if name in ("argmax", "argsort"):
            return self._ragged(shape[attributes["dim"]])
        if name == "slice":  # Counted from the end, as the last position is.
            return self._ragged(attributes["start"])
        if name in ("take", "take_along"):
            return self._ragged(shape[attributes["dim"]]) and given[1].length
        if name == "fft":  # A transform that is padded further may be a causal convolution.
            return str(shape[-1]) in self._lengths
        if name == "conv":
            return self._looks_ahead(node) and not given[0].zero
        return False

    def _looks_ahead(self, conv: Node) -> bool:
        """A centred window does. One with a margin of its whole reach is trimmed to be causal."""
        x, weight = conv.inputs
        geometry = conv.attributes["padding"], conv.attributes["dilation"]
        return any(
            self._ragged(size) and 0 < margin < gap * (int(kernel) - 1)
            for size, kernel, margin, gap in zip(
                x.shape[2:], weight.shape[2:], *geometry, strict=True
            )
        )

    def _ragged(self, *sizes: Size) -> bool:
        return bool(symbols(*sizes) & self._lengths)


def _first_culprit(facts: Iterable[_Facts]) -> Origin | None:
    return next((known.culprit for known in facts if known.culprit), None)
