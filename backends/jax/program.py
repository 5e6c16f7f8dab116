"""A lowered graph as one function of stacked arrays, whose size does not grow with the layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plait.backends.interface import Result
from plait.backends.interpreter import (
    Frame,
    Instruction,
    Routine,
    Slot,
    bind_sizes,
    instruction,
)
from plait.backends.jax.kernels import LOWERINGS
from plait.backends.jax.scan import Column, checkpointed, runs, scanned
from plait.backends.jax.stacks import Layout, Stacked
from plait.ops.graph import Graph, Node
from plait.ops.passes import signature
from plait.ops.value import Value


def stacked_program(
    lowered: Graph, wrt: Collection[str], *, recompute: bool
) -> Callable[[Stacked, Array], Result]:
    """Outputs and updates are stacked wherever their names are, as the optimizer's are."""

    @cache
    def prepared(layout: Layout) -> tuple[Routine, list[list[str]]]:
        named = [_slots(v, layout) for v in (lowered.sources, lowered.outputs, lowered.updates)]
        sources, outputs, updates = named
        checked = lowered.results[len(lowered.outputs) + len(lowered.updates) :]
        results = (*outputs.values(), *updates.values(), *checked)
        steps: list[Instruction] = []
        for run in runs(lowered, wrt):
            span = run.spans[0]
            if run.roles:
                steps.append(scanned(run, recompute=recompute))
            elif span.layer and recompute:
                steps.append(Instruction(checkpointed(span), span.arguments, span.results))
            else:
                steps += _vectorized(span.body, sources.values())
        arguments = tuple(sources.values())
        routine = Routine(arguments, list(_connected(arguments, steps, results)), results)
        return routine, [list(slots) for slots in named]

    def function(arrays: Stacked, key: Array) -> Result:
        routine, (sources, outputs, updates) = prepared(arrays.layout)
        loose = {n: v for n, v in lowered.inputs.items() if n not in arrays.layout.places}
        frame = Frame(bind_sizes(loose, arrays), key=key)
        rest = iter(routine(frame, *[arrays.held[name] for name in sources]))
        return Result(
            {n: next(rest) for n in outputs}, {n: next(rest) for n in updates}, tuple(rest), {}
        )

    return function


def _slots(values: Mapping[str, Value], layout: Layout) -> dict[str, Slot]:
    """The values, by the names under which their arrays are held."""
    slots: dict[str, Slot] = {n: v for n, v in values.items() if n not in layout.places}
    for name, members in layout.members.items():
        if members[0] in values:
            slots[name] = tuple(values[member] for member in members)
    return slots


def _vectorized(body: Sequence[Node], given: Iterable[Slot]) -> Iterator[Instruction]:
    """Nodes that do the same to every member of a stack become one, as in an optimizer's rules."""
    places: dict[Value, tuple[object, int, int]] = {
        value: (column[0], layer, len(column))
        for column in given
        if isinstance(column, tuple)
        for layer, value in enumerate(column)
    }
    groups: dict[object, dict[int, Node]] = {}
    found = []
    for node in body:
        group, depth = dict[int, Node](), 0
        layers = {places[value][1:] for value in node.inputs if value in places}
        if len(layers) == 1 and not node.random:
            ((layer, depth),) = layers
            reads = tuple(places[v][0] if v in places else v for v in node.inputs)
            group = groups.setdefault((signature(node), reads), {})
            group[layer] = node
            first = next(iter(group.values()))
            for value, column in zip(node.outputs, first.outputs, strict=True):
                places[value] = column, layer, depth
        found.append((node, group, depth))
    for node, group, depth in found:
        plain = instruction(node, LOWERINGS)
        if not group or len(group) < depth:
            yield plain
        elif node is next(iter(group.values())):
            alike = [group[layer] for layer in range(depth)]
            columns = zip(*(each.inputs for each in alike), strict=True)
            inputs = tuple(column if column[0] in places else column[0] for column in columns)
            axes = [0 if isinstance(slot, tuple) else None for slot in inputs]
            outputs = tuple(zip(*(each.outputs for each in alike), strict=True))
            yield Instruction(partial(_mapped, plain.function, axes), inputs, outputs)


def _mapped(function: Callable[..., Any], axes: list[int | None], frame: Frame, *xs: Array) -> Any:
    return jax.vmap(partial(function, frame), tuple(axes))(*xs)


def _connected(
    arguments: Sequence[Slot], steps: Sequence[Instruction], results: tuple[Slot, ...]
) -> Iterator[Instruction]:
    """The steps, with arrays stacked or taken out of their stacks wherever that is needed."""
    known: set[Slot] = set()
    homes: dict[Value, tuple[Column, int]] = {}

    def learn(slots: Iterable[Slot]) -> None:
        for slot in slots:
            known.add(slot)
            if isinstance(slot, tuple):
                homes.update({value: (slot, layer) for layer, value in enumerate(slot)})

    def supply(slots: Iterable[Slot]) -> Iterator[Instruction]:
        for slot in (slot for slot in slots if slot not in known):
            if isinstance(slot, tuple):
                yield from supply(slot)
                yield Instruction(lambda _, *members: jnp.stack(members), slot, (slot,))
            else:
                column, layer = homes[slot]
                yield Instruction(partial(lambda i, _, stack: stack[i], layer), (column,), (slot,))
            known.add(slot)

    learn(arguments)
    for step in steps:
        yield from supply(step.inputs)
        yield step
        learn(step.outputs)
    yield from supply(results)
