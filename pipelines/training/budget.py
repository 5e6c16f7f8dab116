"""Whether a training step fits its device, and what would."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from plait.backends.choice import BackendChoice
from plait.backends.selection import traits_of
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.costs.memory import Footprint
from plait.ops.costs.worker import Memory, Worker
from plait.ops.graph import Graph
from plait.ops.module_call import module_in
from plait.ops.sizes import Symbolic, evaluate
from plait.ops.update import Update
from plait.pipelines.data.batches import Examples
from plait.pipelines.data.types import Dataset
from plait.pipelines.models.model import Model
from plait.pipelines.training.settings import Training

GIB = 2**30
AUTO_SHARE = 0.8
"""How much of a device `auto` fills. The rest is for the framework, and for fragmentation."""
PROCESS_BYTES = GIB // 2
"""What Python and a framework take of the host before there is a model."""
_ASSUMED_LENGTH = 16_384
_WORKER_COUNTS = tuple(2**n for n in range(1, 11))
_ALL_THE_SAME = "to launch it all the same, set train.check_memory=false"


def open_axes(graph: Graph) -> dict[str, tuple[str, int]]:
    """Each symbolic size of the graph's inputs, with the first input and axis that has it."""
    found: dict[str, tuple[str, int]] = {}
    for name, value in graph.inputs.items():
        for axis, size in enumerate(value.shape):
            if isinstance(size, Symbolic):
                found.setdefault(str(size), (name, axis))
    return found


def sizes_for(graph: Graph, rows: int, lengths: Mapping[str, int]) -> dict[str, int]:
    """The first axis of an input counts rows. `lengths` has its other open sizes."""
    return {size: lengths[size] if axis else rows for size, (_, axis) in open_axes(graph).items()}


def row_lengths(
    model: Model, graph: Graph, data: Dataset | None, context: int | None
) -> tuple[dict[str, int], list[str]]:
    """The open sizes of a row at their largest, and which of them the real rows may not reach."""
    context = context or model.context
    lengths, guessed = {}, []
    for size, (name, axis) in open_axes(graph).items():
        if not axis:
            continue
        column = data and data.columns.get(model.columns[name])
        known = column.shape[axis - 1] if column and axis <= len(column.shape) else None
        known = known or (context if not data or data.document else data.pad_to)
        lengths[size] = known or context or _ASSUMED_LENGTH
        guessed += [] if known else [size]
    return lengths, guessed


def longest_rows(model: Model, update: Update, examples: Examples) -> dict[str, int]:
    """The open sizes of the inputs, besides the batch's, in the batch that pads them the most."""
    return {
        size: examples.largest_shape(model.columns[name])[axis - 1]
        for size, (name, axis) in open_axes(update.measured).items()
        if axis
    }


def in_words(nbytes: float) -> str:
    unit = min(4, max(0, (int(nbytes).bit_length() - 1) // 10))
    name = ("B", "KiB", "MiB", "GiB", "TiB")[unit]
    return f"{nbytes / 1024**unit:,.{min(unit, 1)}f} {name}"


class Capacity(NamedTuple):
    """The bytes that one worker can have, where they are known."""

    device: int | None = None
    host: int | None = None

    @staticmethod
    def of(traits: Traits, host: int, device: int | None) -> Capacity:
        """`host` is the worker's part of its machine."""
        free = max(host - PROCESS_BYTES, 1)
        return Capacity(free if traits.host_memory else device, free)


UNKNOWN = Capacity()


@dataclass(frozen=True, eq=False)
class Budget:
    """One worker's memory and work under some settings, as predicted from the graph."""

    settings: Training
    update: Update
    backend: BackendChoice
    lengths: Mapping[str, int]
    """Of the longest row."""
    _footprints: dict[int, Footprint] = field(default_factory=dict, init=False)

    @cached_property
    def worker(self) -> Worker:
        traits, settings = traits_of(self.backend), self.settings
        return Worker(
            traits.lower(self.update.measured),
            self.update,
            shards=settings.workers if settings.layout.sharded else 1,
            replicas=1 if settings.layout.sharded else settings.workers,
            keeps_best=bool(settings.eval_every),
            recompute=settings.activation_checkpointing,
            in_place=traits.updates_in_place(self.update),
            update_batch=traits.update_batch,
            on_host=traits.host_memory,
        )

    @property
    def share(self) -> int:
        """The most rows of a batch that one worker takes."""
        return math.ceil(self.settings.batch_size / self.settings.workers)

    @cached_property
    def knows_work(self) -> bool:
        """A line search runs the model as often as it needs to, and a torch module is opaque."""
        return not (self.update.search or module_in(self.update.measured))

    def flops_each(self, examples: Examples) -> float | None:
        """The work of training on one token or example, in the longest row."""
        if not self.knows_work:
            return None
        longest = max(int(source.counts.max()) for source in examples.sources.values())
        sizes = sizes_for(self.update.measured, 1, self.lengths)
        return evaluate(self.worker.work.training, sizes) / longest

    def footprint(self, rows: int) -> Footprint:
        if rows not in self._footprints:
            sizes = sizes_for(self.update.measured, rows, self.lengths)
            self._footprints[rows] = self.worker.footprint(sizes, accumulates=rows < self.share)
        return self._footprints[rows]

    def memory(self, rows: int) -> Memory:
        return self.worker.memory(self.footprint(rows))

    @property
    def asks_compiler(self) -> bool:
        return traits_of(self.backend).always_compiled

    def with_compile(self, compiled: bool) -> Budget:
        if compiled == self.settings.compiled:
            return self
        return replace(self, settings=self.settings.model_copy(update={"compile": compiled}))

    def lasting(self, updates: int) -> Budget:
        return replace(self, settings=self.settings.lasting(updates))

    def room(self, capacity: Capacity) -> int | None:
        """One worker's bytes: as the settings state them, or else those of the device found."""
        return int(self.settings.memory_gb * GIB) if self.settings.memory_gb else capacity.device

    def rows(self, capacity: Capacity) -> int:
        """The micro-batch size, with `auto` worked out."""
        asked, room = self.settings.micro_batch_size, self.room(capacity)
        if isinstance(asked, int):
            return min(asked, self.share)
        # Where the split changes the result, no machine may choose it: the key could not tell.
        if asked is None or room is None or self.update.measured.placement_sensitive:
            return self.share
        return self._most_rows(room if self.settings.memory_gb else AUTO_SHARE * room) or 1

    def refusal(self, rows: int, capacity: Capacity) -> InputError | None:
        """A compiler may need less than eager code. It is held only to what it cannot save."""
        memory, on_host = self.memory(rows), self.worker.on_host
        needed, when = memory.peak, f"during {memory.peak_during}"
        if self.settings.compiled or self.asks_compiler:
            needed = memory.weights + memory.optimizer + memory.host * on_host
            when = "for its weights and optimizer state alone"
        if refusal := self.refusal_of(needed, when, rows, capacity):
            return refusal
        if (
            capacity.host is None
            or (of_host := needed if on_host else memory.host) <= capacity.host
        ):
            return None
        return InputError(
            f"a worker needs {in_words(of_host)} of the host's memory, "
            f"but its part of this machine is {in_words(capacity.host)}",
            hint=f"a checkpoint's copy is {in_words(memory.host)} of that: spread the workers over "
            f"more machines, or train fewer weights\n  {_ALL_THE_SAME}",
        )

    def refusal_of(
        self, needed: int, when: str, rows: int, capacity: Capacity
    ) -> InputError | None:
        room, memory = self.room(capacity), self.memory(rows)
        if room is None or needed <= room:
            return None
        parts = ("weights", "gradients", "optimizer", "activations")
        listed = [f"{part} {in_words(getattr(memory, part))}" for part in parts]
        listed += [f"a checkpoint's copy {in_words(memory.host)}"] * self.worker.on_host
        source = "train.memory_gb gives" if self.settings.memory_gb else "its device has"
        hints = [f"at micro-batch size {rows}: {', '.join(listed)}", *self._ways_out(room)]
        return InputError(
            f"a worker needs {in_words(needed)} {when}, but {source} {in_words(room)}",
            hint="\n  ".join([*hints, _ALL_THE_SAME]),
        )

    def _most_rows(self, room: float) -> int:
        """The rows of the fewest even micro-batches that fit, or 0."""
        if self.memory(self.share).peak <= room:
            return self.share
        most = bisect_right(range(1, self.share), room, key=lambda rows: self.memory(rows).peak)
        if not most:
            return 0
        micro_batches = math.ceil(self.share / most)
        return math.ceil(self.share / micro_batches)

    def _ways_out(self, room: int) -> Iterator[str]:
        sensitive = self.update.measured.placement_sensitive
        if self.settings.micro_batch_size == "auto" and sensitive:
            yield f"auto never splits this batch, as {sensitive[0]} makes the result depend on that"
        for changes in self._alternatives():
            other = replace(self, settings=self.settings.model_copy(update=changes))
            if other.memory(1).peak > room:
                continue
            changes = {**changes, "micro_batch_size": other._most_rows(room)}
            if self._allows(self.settings.model_copy(update=changes)):
                overrides = (f"train.{key}={str(value).lower()}" for key, value in changes.items())
                spread = ", with that much for each worker" if "workers" in changes else ""
                yield f"it would fit with {' '.join(overrides)}{spread}"
                return
        yield "no micro-batch size or strategy fits: shorten train.context, or train fewer weights"

    def _allows(self, settings: Training) -> bool:
        try:
            settings.check_shares(self.backend)
            settings.layout.refuse_untested(traits_of(self.backend), self.update)
        except InputError:
            return False
        return True

    def _alternatives(self) -> Iterator[dict[str, Any]]:
        """From the least change to the greatest."""
        yield {}
        recomputing = [] if self.settings.activation_checkpointing else [True]
        yield from ({"activation_checkpointing": on} for on in recomputing)
        for workers in (n for n in _WORKER_COUNTS if n >= self.settings.workers):
            sharding = {"strategy": "fsdp", "workers": workers}
            if self.settings.batch_size % workers:
                sharding["batch_size"] = math.ceil(self.settings.batch_size / workers) * workers
            yield sharding
            yield from ({**sharding, "activation_checkpointing": on} for on in recomputing)
