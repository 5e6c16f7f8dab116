"""What a primitive declares about itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from plait.ops.graph import Node
from plait.ops.sizes import Size
from plait.ops.tracing import tracer
from plait.ops.types import DType, TensorType
from plait.ops.value import Value

Count: TypeAlias = Callable[[Node], Size]
Retains: TypeAlias = Callable[[Node, Sequence[bool]], Sequence[Value]]
"""Given which inputs need a gradient, the tensors that are kept for the backward pass."""
BackwardCount: TypeAlias = Callable[[Node, Sequence[bool]], Size]
"""A cost of the backward pass, given which inputs need a gradient."""


def nothing(node: Node) -> Size:
    return 0


def per_output(node: Node) -> Size:
    return node.outputs[0].type.size


def per_input(node: Node) -> Size:
    return node.inputs[0].type.size


def keeps_inputs(node: Node, needed: Sequence[bool]) -> Sequence[Value]:
    return node.inputs


def keeps_output(node: Node, needed: Sequence[bool]) -> Sequence[Value]:
    return node.outputs


def keeps_all(node: Node, needed: Sequence[bool]) -> Sequence[Value]:
    return (*node.inputs, *node.outputs)


def keeps_other_factor(node: Node, needed: Sequence[bool]) -> Sequence[Value]:
    """A product's gradient for one factor needs only the other."""
    return [node.inputs[1 - i] for i in (0, 1) if needed[i]]


def keeps_input(position: int) -> Retains:
    return lambda node, needed: (node.inputs[position],)


def intermediate(dtype: DType, *shape: Size) -> Value:
    """A tensor that an operation makes for itself, and that the graph does not see."""
    return Value(0, TensorType(dtype, shape))


def product_for_each_factor(node: Node, needed: Sequence[bool]) -> Size:
    return cast(Costed, node.operation).matmul_flops(node) * sum(needed[:2])


@dataclass(frozen=True, eq=False, kw_only=True)
class Costed:
    """What a primitive or a kernel costs when it runs eagerly. `ops.costs` only adds these up."""

    differentiable: bool = True
    matmul_flops: Count = nothing
    """A multiply-add is 2."""
    backward_flops: BackwardCount = product_for_each_factor
    elementwise: Count = per_output
    retains: Retains = lambda node, needed: ()
    scratch: BackwardCount = lambda node, needed: 0
    """Bytes that its backward pass needs for a moment, besides the gradients themselves."""
    forward_scratch: BackwardCount = lambda node, needed: 0
    """Bytes that its forward pass needs for a moment, besides what it gives and retains."""
    retains_gradients: Callable[[Node], bool] = lambda node: False
    """Whether what it retains is the gradients, which its backward pass scales in place."""
    converts_inputs: bool = False
    """Whether it converts its other float inputs to the type of the first, whatever theirs."""
    view: bool = False
    """Whether the output can share the memory of the first input."""
    keeps_layout: bool = False
    """Whether the output's axes lie in memory in the same order as an input's."""
    passes_gradient: bool = False
    """Whether an input of the output's size gets the output's gradient itself, and no copy."""


PRIMITIVES: dict[str, Primitive] = {}


@dataclass(frozen=True, eq=False)
class Primitive(Costed):
    """Calling one adds a node. Backends lower it as `function(*inputs, **attributes)`."""

    name: str
    opcode: int
    """Never changed and never used again."""
    signature: Callable[..., TensorType | tuple[TensorType, ...]]
    """Output types from input types and attributes. It raises on what it does not accept."""
    random: bool = False
    keeps_zero: Callable[[Sequence[bool]], bool] = lambda zeros: False
    """Given which inputs are zero at some place, whether it gives zero there."""
    hides_axes: bool = False
    """Whether it works along axes that its shapes and `dim` do not show."""

    def __post_init__(self) -> None:
        assert all(self.name != p.name and self.opcode != p.opcode for p in PRIMITIVES.values())
        PRIMITIVES[self.name] = self

    def emit(self, *inputs: Value, **attributes: Any) -> tuple[Value, ...]:
        current = tracer()
        types = self.signature(*(value.type for value in inputs), **attributes)
        outputs = tuple(map(current.value, types if isinstance(types, tuple) else (types,)))
        node = Node(self, inputs, attributes, outputs, current.origin)
        current.body.append(node)
        current.producers.update(dict.fromkeys(outputs, node))
        return outputs

    def __call__(self, *inputs: Value, **attributes: Any) -> Value:
        (output,) = self.emit(*inputs, **attributes)
        return output
