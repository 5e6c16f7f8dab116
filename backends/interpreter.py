"""Runs a lowered graph by calling a backend's function for each node.

Eager frameworks execute these calls; compiling ones trace them once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from plait.errors import InputError
from plait.ops.graph import Block, Graph, Node, nodes
from plait.ops.sizes import Symbolic, evaluate, show
from plait.ops.value import Value

Array: TypeAlias = Any
"""A framework's own tensor."""
Lowerings: TypeAlias = Mapping[str, Callable[..., Any]]
Slot: TypeAlias = Any
"""What one array stands for: a `Value`, or a tuple of them where the array is their stack."""
F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class Frame:
    """What one call knows besides its arrays."""

    sizes: Mapping[str, int]
    device: Any = None
    key: Any = None
    """The random stream, in frameworks that pass it explicitly. Each draw replaces it."""

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(evaluate(size, self.sizes) for size in value.shape)


def framed(lowering: F) -> F:
    """Mark a lowering that wants the `Frame` as its first argument."""
    lowering.framed = True  # type: ignore[attr-defined]
    return lowering


@dataclass(frozen=True)
class Instruction:
    """A node or a layer, ready to be called."""

    function: Callable[..., Any]
    """Takes the frame and the inputs. Gives an array, or a sequence with one for each output."""
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


class Routine:
    """Instructions as a function of arguments. Each array is let go after its last use."""

    def __init__(
        self,
        arguments: Sequence[Slot],
        instructions: Sequence[Instruction],
        results: Sequence[Slot],
    ) -> None:
        self.arguments, self.results = tuple(arguments), tuple(results)
        live = set(results)
        self._steps = []
        for item in reversed(instructions):
            dying = {*item.inputs, *item.outputs} - live
            live.update(item.inputs)
            self._steps.append((item.function, item.inputs, item.outputs, dying))
        self._steps.reverse()

    def __call__(self, frame: Frame, *arguments: Array) -> tuple[Array, ...]:
        arrays = dict(zip(self.arguments, arguments, strict=True))
        for function, inputs, outputs, dying in self._steps:
            result = function(frame, *[arrays[value] for value in inputs])
            if isinstance(result, tuple | list):
                arrays.update(zip(outputs, result, strict=True))
            else:
                arrays[outputs[0]] = result
            for value in dying:
                del arrays[value]
        return tuple([arrays[value] for value in self.results])


def routine(block: Block, lowerings: Lowerings) -> Routine:
    instructions = [instruction(node, lowerings) for node in nodes(block.body)]
    return Routine(block.arguments, instructions, block.results)


def program(
    lowered: Graph, lowerings: Lowerings, device: Any = None
) -> Callable[..., tuple[Array, ...]]:
    """A function from arrays by name and a random key to the arrays of `lowered.results`."""
    sources = lowered.sources
    run = routine(Block(tuple(sources.values()), lowered.body, lowered.results), lowerings)

    def function(arrays: Mapping[str, Array], key: Array = None) -> tuple[Array, ...]:
        frame = Frame(bind_sizes(lowered.inputs, arrays), device, key)
        return run(frame, *[arrays[name] for name in sources])

    return function


def instruction(node: Node, lowerings: Lowerings) -> Instruction:
    """The lowering gets sizes as integers, and a loop's body as a `Routine`.

    One that is `stateful` is a class, of which each node has an instance.
    """
    lowering = lowerings[node.operation.name]
    bodies = {key: routine(block, lowerings) for key, block in node.blocks.items()}
    attributes = {**node.attributes, **bodies}
    present = attributes.pop("present", ())
    symbolic = {key: attributes.pop(key) for key in list(attributes) if _symbolic(attributes[key])}
    stateful = hasattr(lowering, "stateful")
    fixed = lowering(**attributes) if stateful else partial(lowering, **attributes)
    wants_frame = hasattr(lowering, "framed")

    def function(frame: Frame, *inputs: Array) -> Any:
        if not all(present):
            given = iter(inputs)
            inputs = tuple([next(given) if there else None for there in present])
        sizes = {key: _concrete(size, frame.sizes) for key, size in symbolic.items()}
        return fixed(frame, *inputs, **sizes) if wants_frame else fixed(*inputs, **sizes)

    return Instruction(function, node.inputs, node.outputs)


def bind_sizes(inputs: Mapping[str, Value], arrays: Mapping[str, Array]) -> dict[str, int]:
    """The value of each symbolic size, read from the arrays, which must agree with the graph."""
    sizes: dict[str, int] = {}
    for name, value in inputs.items():
        if name not in arrays:
            raise InputError(f"the graph's input {name!r} was not given")
        shape = tuple(arrays[name].shape)
        pairs: Iterable[Any] = zip(value.shape, shape, strict=False)
        bound = [sizes.setdefault(str(n), m) if isinstance(n, Symbolic) else n for n, m in pairs]
        if len(shape) != value.ndim or tuple(bound) != shape:
            raise InputError(f"input {name!r} must be {show(value.shape)}, got {show(shape)}")
    return sizes


def _symbolic(attribute: object) -> bool:
    parts = attribute if isinstance(attribute, tuple) else (attribute,)
    return any(isinstance(part, Symbolic) for part in parts)


def _concrete(attribute: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(attribute, tuple):
        return tuple([evaluate(size, sizes) for size in attribute])
    return evaluate(attribute, sizes)
