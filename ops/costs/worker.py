"""One worker's share of a training update, or of an evaluation: its work and its memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from plait.ops.costs.memory import Footprint, footprint
from plait.ops.costs.tape import Tape, record
from plait.ops.costs.work import Work, total_work
from plait.ops.graph import Graph, Variable
from plait.ops.passes import lower
from plait.ops.patterns import layer_of
from plait.ops.rule_batches import RuleBatch, rule_batches
from plait.ops.sizes import evaluate
from plait.ops.update import LOSS_SUM, Update

_COPIES_IN_TRANSIT = 2
"""Of one tensor on the host: as it is read, and as the framework takes it."""


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    """Parameters, and state that is not trained."""
    gradients: int
    optimizer: int
    activations: int
    """What the forward pass retains for the backward pass."""
    host: int
    """What passes through the host as weights are read, or waits there to be saved."""
    peak: int
    """On the device. If that is the host, it includes `host`."""
    peak_during: str


@dataclass(frozen=True, eq=False)
class Worker:
    """The costs of a graph on one worker."""

    lowered: Graph
    """With the kernels of its backend in place."""
    update: Update | None = None
    """Without one, the graph is only evaluated."""
    shards: int = 1
    """How many workers share the weights, gradients and optimizer state between them."""
    replicas: int = 1
    """How many workers hold the same weights. Gradients are then copied, to be added up."""
    keeps_best: bool = False
    """Whether the best weights wait on the host for the next checkpoint."""
    recompute: bool = False
    in_place: bool = False
    """Whether the update writes over the old weights and state."""
    update_batch: int | None = None
    """If it does not as a whole, but a batch of like weights at a time: their most elements."""
    on_host: bool = False
    """Whether the device's memory is also where weights are loaded and checkpoints are made."""

    @cached_property
    def tape(self) -> Tape:
        if not self.update:
            return record(self.lowered)
        wrt = self.update.differentiated
        return record(self.lowered, wrt, [LOSS_SUM], recompute=self.recompute)

    @cached_property
    def work(self) -> Work:
        """Of one micro-batch, in terms of its sizes."""
        return total_work(self.tape)

    def footprint(self, sizes: Mapping[str, int], *, accumulates: bool = False) -> Footprint:
        resident = [variable.value for variable in self.lowered.variables.values()]
        return footprint(self.tape, sizes, resident, accumulates=accumulates or self.shards > 1)

    def memory(self, passing: Footprint) -> Memory:
        """`passing` is the `footprint` of one micro-batch."""
        graph, update = self.lowered, self.update
        trained = [graph.parameters[name] for name in (update.differentiated if update else ())]
        weights = self._shard(graph.parameters.values()) + _bytes(graph.state.values())
        gradients = self._shard(trained)
        optimizer = self._shard(update.graph.state.values()) if update else 0
        held = weights + optimizer
        phases = {
            "the backward pass" if update else "the forward pass": (
                held + gradients * passing.accumulates + self._gathered + passing.peak
            ),
            "the sum over workers": held + 2 * gradients if self.replicas > 1 else 0,
            "the update": held + gradients + self._update_scratch,
        }
        variables = graph.variables.values()
        retained = sum(passing.retained.values())
        host = self._saved(optimizer)
        loading = _COPIES_IN_TRANSIT * max((self._shard([v]) for v in variables), default=0)
        if self.on_host:
            phases = {phase: size + host for phase, size in phases.items()}
            phases["loading"] = held + loading
        during = max(phases, key=lambda phase: phases[phase])
        host = host if self.on_host else max(host, loading)
        return Memory(weights, gradients, optimizer, retained, host, phases[during], during)

    def _saved(self, optimizer: int) -> int:
        """A checkpoint's copy, which is written while training goes on. Replicas divide it."""
        if not self.update:
            return 0
        moved = [self.lowered.parameters[name] for name in self.update.rules]
        weights = self._shard(moved) + _bytes(self.lowered.state.values())
        return math.ceil((weights * (1 + self.keeps_best) + optimizer) / self.replicas)

    def _shard(self, variables: Iterable[Variable]) -> int:
        """Each is cut along its first axis, and the last piece is padded."""
        total = 0
        for variable in variables:
            rows = evaluate(variable.value.shape[0], {}) if variable.value.ndim else 1
            total += _bytes([variable]) // max(rows, 1) * math.ceil(rows / self.shards)
        return total

    @cached_property
    def _gathered(self) -> int:
        """Whole copies: what is in no layer, the layer at work with its gradients, and the next."""
        if self.shards == 1 or not self.update:
            return 0
        whole: Counter[str | None] = Counter()
        trained: Counter[str | None] = Counter()
        layers = set(self.lowered.layers)
        for name, variable in self.lowered.parameters.items():
            layer = layer_of(name, layers)
            whole[layer] += _bytes([variable])
            trained[layer] += _bytes([variable]) * variable.trainable
        outside = whole.pop(None, 0) + trained.pop(None, 0)
        return outside + sum(sorted(whole.values())[-2:]) + max(trained.values(), default=0)

    @cached_property
    def _update_scratch(self) -> int:
        if not self.update:
            return 0
        if self.in_place:  # One gradient at a time is squared, for the norm.
            return max(self._shard([self.lowered.parameters[n]]) for n in self.update.rules)
        if self.update_batch and not self.update.search:
            batches = rule_batches(self.update, self.update_batch)
            return max(map(_batch_scratch, batches)) // self.shards
        rules = lower(self.update.graph)
        return footprint(record(rules), {}, rules.sources.values()).peak // self.shards


def _batch_scratch(batch: RuleBatch) -> int:
    """Several weights are first copied into one stack, as are their gradients and state."""
    count, graph = len(batch.reads), batch.lowered
    resident = graph.sources.values() if count == 1 else ()
    return count * footprint(record(graph), {}, resident).peak


def _bytes(variables: Iterable[Variable]) -> int:
    return sum(evaluate(variable.value.type.nbytes, {}) for variable in variables)
