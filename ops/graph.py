"""The graph that is checked, costed and run: primitives, inside the op calls that made them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.ops.initial import Constraint, Drawn, Init
from plait.ops.lazy import Weights
from plait.ops.sizes import evaluate
from plait.ops.types import DType
from plait.ops.value import Value

Arrays: TypeAlias = dict[str, NDArray[Any]]
Merge: TypeAlias = Literal["mean", "sum", "first"]
OnSequences: TypeAlias = Literal["attends", "tokenwise"]


@dataclass(frozen=True)
class Origin:
    """The named node of the user's graph that something was expanded from."""

    path: str = ""
    op: str = ""
    root: str = ""
    """Where the whole graph stands in the manifest."""

    def __str__(self) -> str:
        where = ".".join(filter(None, (self.root, self.path)))
        return f"{where} ({self.op})" if where and self.op else where or self.op


class Operation(Protocol):
    """What a node runs: a primitive or, after lowering, a backend's kernel."""

    @property
    def name(self) -> str: ...
    @property
    def random(self) -> bool: ...


@dataclass(frozen=True, eq=False)
class Node:
    """One use of a primitive or a kernel."""

    operation: Operation
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def blocks(self) -> dict[str, Block]:
        return {key: v for key, v in self.attributes.items() if isinstance(v, Block)}

    @property
    def random(self) -> bool:
        inner = (node for block in self.blocks.values() for node in nodes(block.body))
        return self.operation.random or any(node.random for node in inner)


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a composite, with its expansion. A backend may put a kernel in its place."""

    op: str
    tensors: Mapping[str, Value]
    """Its inputs and the parameters that it learns, by their local names."""
    config: Mapping[str, Any]
    outputs: tuple[Value, ...]
    body: tuple[Node | Call, ...]
    origin: Origin
    on_sequences: OnSequences | None


@dataclass(frozen=True, eq=False)
class Block:
    """The body of a loop. It reads nothing but its arguments."""

    arguments: tuple[Value, ...]
    body: tuple[Node | Call, ...]
    results: tuple[Value, ...]


@dataclass(frozen=True)
class Variable:
    """A named array that lives between calls: a parameter, or state that is not trained."""

    value: Value
    init: Init
    trainable: bool = False
    constraint: Constraint | None = None
    """If set, the array holds the logarithm or the logit of what the graph uses."""
    merge: Merge | None = None
    """`first` is for a torch module's buffers: as in PyTorch's DDP, all take those of rank 0."""
    stored: DType | None = None
    """A narrower type in which it is held on the device. Lowering puts in the casts."""

    @property
    def dtype(self) -> DType:
        """On the device."""
        return self.stored or self.value.dtype

    def initial(self, name: str, seed: int) -> Drawn:
        shape = tuple(evaluate(size, {}) for size in self.value.shape)
        return Drawn(shape, np.dtype(self.value.dtype), self.init, self.constraint, seed, name)


@dataclass(frozen=True)
class Check:
    """A boolean scalar that must be true, or the call that computed it is an error."""

    holds: Value
    message: str
    origin: Origin
    details: tuple[Value, ...] = ()
    """Scalars that fill the message's `{}` fields."""


@dataclass(frozen=True)
class Site:
    """A named node of the user's graph, as rewrites see it and as the graph remembers it."""

    path: str
    op: str
    inputs: Mapping[str, Any]
    config: Mapping[str, Any]
    outputs: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced computation, from named inputs and variables to named outputs."""

    inputs: Mapping[str, Value]
    parameters: Mapping[str, Variable]
    state: Mapping[str, Variable]
    body: tuple[Node | Call, ...]
    outputs: Mapping[str, Value]
    updates: Mapping[str, Value]
    """The new values of state."""
    checks: tuple[Check, ...]
    sites: Mapping[str, Site]
    layers: tuple[str, ...]
    """Paths of the passes of every `control.repeat`: the units of sharding and recomputation."""
    row_couplers: tuple[Origin, ...]
    """Ops whose result for one row of a batch depends on the other rows."""

    @property
    def variables(self) -> dict[str, Variable]:
        return {**self.parameters, **self.state}

    @property
    def sources(self) -> dict[str, Value]:
        """Everything that a call is given, by name."""
        return {**self.inputs, **{name: v.value for name, v in self.variables.items()}}

    @property
    def results(self) -> tuple[Value, ...]:
        """Everything that a call gives back."""
        checked = (value for check in self.checks for value in (check.holds, *check.details))
        return (*self.outputs.values(), *self.updates.values(), *checked)

    @property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name, variable in self.parameters.items() if variable.trainable)

    @property
    def random(self) -> bool:
        return any(node.random for node in nodes(self.body))

    @property
    def placement_sensitive(self) -> tuple[Origin, ...]:
        """Ops that make the result depend on how a batch is split: random or row-coupling ones."""
        random = (node.origin for node in nodes(self.body) if node.random)
        return tuple(dict.fromkeys((*random, *self.row_couplers)))

    def initial_weights(self, seed: int) -> Weights:
        return {name: variable.initial(name, seed) for name, variable in self.variables.items()}

    def initial_arrays(self, seed: int) -> Arrays:
        return {name: np.array(drawn) for name, drawn in self.initial_weights(seed).items()}


def _walk(body: Iterable[Node | Call], *, in_loops: bool = False) -> Iterator[Node | Call]:
    """Everything in order, each call before its expansion. Loop bodies only with `in_loops`."""
    for item in body:
        yield item
        if isinstance(item, Call):
            yield from _walk(item.body, in_loops=in_loops)
        elif in_loops:
            for block in item.blocks.values():
                yield from _walk(block.body, in_loops=True)


def nodes(body: Iterable[Node | Call], *, in_loops: bool = False) -> Iterator[Node]:
    return (item for item in _walk(body, in_loops=in_loops) if isinstance(item, Node))


def calls(body: Iterable[Node | Call], *, in_loops: bool = False) -> Iterator[Call]:
    return (item for item in _walk(body, in_loops=in_loops) if isinstance(item, Call))


def flatten(result: object, prefix: str = "") -> dict[str, Value]:
    """An op's outputs by dotted name. A lone tensor has the name `prefix`; None is left out."""
    if isinstance(result, Value):
        return {prefix: result}
    return {
        name: value
        for key, part in members(result).items()
        for name, value in flatten(part, f"{prefix}.{key}" if prefix else key).items()
    }


def members(result: object) -> dict[str, Any]:
    """The parts of a mapping, a named tuple or a sequence, by name or position."""
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", None) or map(str, range(len(result)))
        return dict(zip(names, result, strict=True))
    return {}
