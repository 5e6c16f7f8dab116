"""Data parallelism, applied from outside a learner. Models and losses know nothing of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.backends.capturable import refuse_uncapturable
from plait.backends.interface import derive_seed
from plait.backends.interpreter import Array
from plait.backends.learner import Checks, Learner, MicroBatches, Totals
from plait.backends.process_group import ProcessGroup
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.lazy import Weight
from plait.ops.module_call import refuse_module
from plait.ops.update import Update, row_mixer

Strategy: TypeAlias = Literal["ddp", "fsdp"]


@dataclass(frozen=True)
class Layout:
    """How training is laid out over processes and memory."""

    workers: int = 1
    strategy: Strategy = "ddp"
    recompute: bool = False

    @property
    def sharded(self) -> bool:
        return self.workers > 1 and self.strategy == "fsdp"

    def refuse_untested(self, traits: Traits, update: Update) -> None:
        if traits.captures:
            refuse_uncapturable(traits, update, self.workers, recompute=self.recompute)
        if self.recompute:
            _refuse_recomputing(traits, update)
        if self.workers > 1:
            refuse_several_workers(traits, "train.workers")
            _refuse_unshareable(update)
        if self.sharded:
            refuse_sharding_a_module(update.measured, "train.strategy")
        if self.sharded and not traits.compiler_shards:
            _refuse_unshardable(traits, update)


def refuse_several_workers(traits: Traits, place: str) -> None:
    if not traits.process_group_class:
        raise InputError(
            f"{traits.name}:{traits.device} runs on one worker only",
            place=place,
            hint=f"set {place}=1, or use cpu, cuda, or xla on a CPU or GPU",
        )


def refuse_sharding_a_module(graph: Graph, place: str) -> None:
    refuse_module(graph, "fsdp cannot find the layers of", place=place, hint=f"set {place}=ddp")


class DataParallelLearner(Learner):
    """Each worker accumulates its own rows, the totals are added, and all make the same update."""

    def __init__(self, inner: Learner, group: ProcessGroup, summed: Collection[str] = ()) -> None:
        """`summed` names the totals that `inner` adds up over the group by itself."""
        self._inner, self._summed, self.group = inner, summed, group
        self.backend, self.update, self.graph = inner.backend, inner.update, inner.graph
        self.compiled, self.variables, self.arrays = inner.compiled, inner.variables, inner.arrays

    def accumulate(self, micro_batches: MicroBatches, seed: int) -> tuple[Totals, Checks]:
        before = {name: self.arrays[name] for name in self.graph.updates}
        totals, checks = self._inner.accumulate(micro_batches, derive_seed(seed, self.group.rank))
        totals |= self.group.sum({n: x for n, x in totals.items() if n not in self._summed})
        if before:
            rows = sum(len(next(iter(batch.values()))) for batch in micro_batches)
            self._merge_state(before, rows)
        return totals, checks

    def apply(self, totals: Totals, lr: float, seed: int) -> Array:
        norm = self._inner.apply(totals, lr, seed)
        self.arrays = self._inner.arrays
        return norm

    def compiled_bytes(self, batch: Mapping[str, NDArray[Any]]) -> int | None:
        return self._inner.compiled_bytes(batch)

    def gradients(self, totals: Totals) -> dict[str, Array]:
        return self._inner.gradients(totals)

    def micro_batch_seed(self, seed: int, index: int) -> int:
        return self._inner.micro_batch_seed(derive_seed(seed, self.group.rank), index)

    def assign(self, arrays: Mapping[str, Weight]) -> None:
        self._inner.assign(arrays)

    def state(self) -> dict[str, Array]:
        return self._inner.state()

    def _merge_state(self, before: Mapping[str, Array], rows: int) -> None:
        """After every update, so that a checkpoint holds every rank's state."""
        merges = {name: self.variables[name].merge for name in before}
        weight = self.backend.place(np.asarray(rows, np.float32))

        def share(name: str) -> Array:
            new = self.arrays[name]
            if merges[name] != "first":
                return new * weight if merges[name] == "mean" else new - before[name]
            zeros = tuple(new.shape), 0, self.variables[name].dtype
            return new if self.group.is_rank_zero else self.backend.full(*zeros)

        with self.backend.settings():
            sums = self.group.sum({name: share(name) for name in before} | {"": weight})
            for name, merge in merges.items():
                merged = sums[name] / sums[""] if merge == "mean" else sums[name]
                self.arrays[name] = before[name] + merged if merge == "sum" else merged


def _refuse_recomputing(traits: Traits, update: Update) -> None:
    place = "train.activation_checkpointing"
    if not traits.recomputes:
        raise InputError(f"{traits.name} does not support it", place=place, hint="set it to false")
    hint = "set it to false, and use torch.utils.checkpoint in the module, with use_reentrant=False"
    refuse_module(update.measured, "cannot find the layers of", place=place, hint=hint)
    if not update.measured.layers:
        raise InputError(
            "works layer by layer, and the model repeats none",
            place=place,
            hint="build its layers with control.repeat, or set this to false",
        )


def _refuse_unshareable(update: Update) -> None:
    way_out = "set train.workers=1"
    for rule in update.rules.values():
        if rule.op.direction or rule.op.activations:
            raise InputError(
                f"{rule.op.id} runs on one worker only",
                place="train.workers",
                hint=f"{way_out}, or use another optimizer",
            )
    for name in update.measured.updates:
        if not update.measured.state[name].merge:
            raise InputError(
                f"training changes the state {name}, and workers' copies of it cannot be merged",
                place="train.workers",
                hint=f"{way_out}, or declare it as State(..., merge='mean') or merge='sum'",
            )


def _refuse_unshardable(traits: Traits, update: Update) -> None:
    for rule in update.rules.values():
        if not rule.op.elementwise:
            raise InputError(
                f"fsdp on {traits.name} cannot give {rule.op.id} whole weights",
                place="train.strategy",
                hint="use ddp, backend=xla, or an optimizer that is elementwise, such as adamw",
            )
    if mixing := row_mixer(update):
        raise InputError(
            "is declared elementwise, but depends on the whole weight",
            place=str(mixing),
            hint="take elementwise=True out of its declaration, and set train.strategy=ddp",
        )
