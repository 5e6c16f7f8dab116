"""A user's torch module as one node, whose weights and buffers are the graph's own variables.

It is no primitive and no op: only PyTorch runs it, and no YAML can name it. All that reads a graph
takes the worst of it: that it is random, couples its rows and works along every axis.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plait.errors import InputError
from plait.ops.graph import Graph, Node, Variable
from plait.ops.initial import ZEROS
from plait.ops.primitives.declaration import Costed, nothing
from plait.ops.schema import Config
from plait.ops.sizes import Size
from plait.ops.spec import InputSpec
from plait.ops.tracing import couple_rows, tracer
from plait.ops.types import TensorType, is_float
from plait.ops.value import Value


class Interface(Config):
    """What a module takes, gives and holds, as found by running it."""

    inputs: dict[str, InputSpec]
    keywords: dict[str, str]
    """The argument of `forward` for each input. The one that is not listed is given first."""
    outputs: dict[str, InputSpec]
    parameters: dict[str, InputSpec]
    buffers: dict[str, InputSpec]
    frozen: tuple[str, ...] = ()
    """The parameters that require no gradient."""
    hidden_matrices: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Builder:
    """Makes a new instance of a module. Its weights are to be replaced."""

    name: str
    digest: str
    """Of its class's name and arguments."""
    build: Callable[[], Any]
    interface: Interface


@dataclass(frozen=True, eq=False, kw_only=True)
class _ModuleCall(Costed):
    """Declares what a primitive does. It takes the inputs, the parameters and the buffers, and
    gives the outputs and the buffers."""

    name: str = "module"
    random: bool = True
    hides_axes: bool = True

    def keeps_zero(self, zeros: Sequence[bool]) -> bool:
        return False


MODULE = _ModuleCall(elementwise=nothing)


def call_module(builder: Builder, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """Its variables keep the names of its `state_dict`."""
    current, interface = tracer(), builder.interface
    axes: dict[int | str, Size] = {}
    for name, declared in interface.inputs.items():
        pairs = zip(declared.shape, inputs[name].shape, strict=True)
        axes |= {axis: size for axis, size in pairs if isinstance(axis, str)}

    def value(declared: InputSpec) -> Value:
        dtype = current.float if is_float(declared.dtype) else declared.dtype
        shape = tuple(axes[size] if isinstance(size, str) else size for size in declared.shape)
        return current.value(TensorType(dtype, shape))

    parameters = {name: value(declared) for name, declared in interface.parameters.items()}
    buffers = {name: value(declared) for name, declared in interface.buffers.items()}
    for name, weight in parameters.items():
        current.parameters[name] = Variable(weight, ZEROS, name not in interface.frozen)
    current.state |= {name: Variable(held, ZEROS, merge="first") for name, held in buffers.items()}
    current.claimed |= {*parameters, *buffers}

    outputs = {name: value(declared) for name, declared in interface.outputs.items()}
    after = {name: value(declared) for name, declared in interface.buffers.items()}
    given = (*(inputs[name] for name in interface.inputs), *parameters.values(), *buffers.values())
    attributes = {"builder": builder, "training": current.training, "precision": current.precision}
    made = (*outputs.values(), *after.values())
    current.body.append(Node(MODULE, given, attributes, made, current.origin))
    if current.training:
        current.updates |= after
    couple_rows()
    return outputs


def module_in(graph: Graph) -> Builder | None:
    calls = (item for item in graph.body if isinstance(item, Node) and item.operation is MODULE)
    return next((call.attributes["builder"] for call in calls), None)


def with_module_attributes(graph: Graph, **attributes: Any) -> Graph:
    """With more keywords for whatever runs its module, if it has one."""
    body = (
        replace(item, attributes={**item.attributes, **attributes})
        if isinstance(item, Node) and item.operation is MODULE
        else item
        for item in graph.body
    )
    return replace(graph, body=tuple(body))


def refuse_module(graph: Graph, what: str, *, place: str, hint: str) -> None:
    """`what` cannot be done if the graph has a module."""
    if builder := module_in(graph):
        raise InputError(f"{what} the torch module {builder.name}", place=place, hint=hint)
