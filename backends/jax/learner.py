"""A learner that holds the weights of equal layers as stacks, and their optimizer state too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from plait.backends.functional import FunctionalLearner
from plait.backends.jax.scan import runs
from plait.backends.jax.stacks import Layout, Names, Stacked
from plait.backends.learner import Totals
from plait.ops.catalogue.optimizers import STATE
from plait.ops.graph import Graph
from plait.ops.update import Update


class StackedLearner(FunctionalLearner):
    """A scan reads the stacks where they lie, and one run of a rule moves a whole stack."""

    def stack(self, join: Callable[[Sequence[Array]], Array]) -> None:
        """One stack at a time, so that only its members are ever held twice."""
        layout = _layout(self.backend.traits.lower(self.graph), self.update)
        held = self.arrays
        for name, members in layout.members.items():
            if members[0] in held:
                held[name] = join([held.pop(member) for member in members]).block_until_ready()
        self.arrays: Any = Stacked(layout, held)

    def gradients(self, totals: Totals) -> dict[str, Any]:
        held = Stacked(self.arrays.layout, totals)
        return {name: held.in_place(f"gradient.{name}") for name in self.update.differentiated}

    def state(self) -> dict[str, Any]:
        return {name: self.arrays.in_place(name) for name in self.variables}


def _layout(lowered: Graph, update: Update) -> Layout:
    """A model's own state stays apart: it is small, and workers merge it by name."""
    names = {variable.value: name for name, variable in lowered.parameters.items()}
    stacks: list[Names] = []
    for column in (c for run in runs(lowered, update.differentiated) for c in run.columns):
        if names.keys() >= set(column) and len(set(column)) == len(column):
            weights = tuple(names.pop(value) for value in column)
            if len({name in update.rules for name in weights}) == 1:
                stacks += [weights, tuple(f"gradient.{name}" for name in weights)]
                stacks += _rule_state(weights, update.graph)
    return Layout(stacks)


def _rule_state(weights: Names, rules: Graph) -> list[Names]:
    """The slots that the rules of all these weights have."""
    prefix, state = f"{STATE}.{weights[0]}.", rules.state
    slots = [name.removeprefix(prefix) for name in state if name.startswith(prefix)]
    columns = [tuple(f"{STATE}.{name}.{slot}" for name in weights) for slot in slots]
    whole = [column for column in columns if state.keys() >= set(column)]
    return [column for column in whole if len({state[name].value.type for name in column}) == 1]
