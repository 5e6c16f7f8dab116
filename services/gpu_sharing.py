"""Lets steps share a GPU when their predicted memory fits, and tries alone one that runs out."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from plait.backends.selection import traits_of
from plait.errors import PlaitError, Stopped, located
from plait.pipelines.context import Event, Note, Progress
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.scheduling.scheduler import Deliver, Executor
from plait.pipelines.store import Record
from plait.pipelines.training.budget import AUTO_SHARE, GIB, in_words

if TYPE_CHECKING:
    from plait.services.placement import Node

CONTEXT_BYTES = GIB
"""What CUDA and its libraries take of a GPU in each process, besides the tensors."""
_HOST_BYTES = 2 * GIB
"""What such a process takes of the host, before it has a model."""
# In the words of PyTorch, CUDA, cuBLAS, cuDNN, XLA, Plait's own check and the executor.
_RAN_OUT = re.compile(
    r"out of memory|OutOfMemory|ALLOC(ATION)?_FAILED|RESOURCE_EXHAUSTED|a worker needs|process died"
)


@dataclass(frozen=True)
class Gpus:
    """A cluster's GPUs, each with what the least of them has."""

    count: int
    bytes: int
    cpus: float
    """Its part of its node's, as is `host_bytes`."""
    host_bytes: float

    def sharers(self, peak: int, concurrent_steps: int) -> int:
        """How many steps with this peak go on one. No GPU is shared while another would be idle."""
        limits = (
            math.ceil(concurrent_steps / self.count),
            self.bytes // (peak / AUTO_SHARE + CONTEXT_BYTES),
            self.cpus,
            self.host_bytes // (peak + _HOST_BYTES),
        )
        return max(1, int(min(limits)))


def find_gpus(nodes: Sequence[Node]) -> Gpus | None:
    """None if there are none, or if any does not say its size or admits only one process."""
    from plait.services.nodes import ask_nodes  # It imports Ray.

    nodes = [node for node in nodes if node.resources.get("GPU")]
    sizes = [size for _, size in ask_nodes(nodes, lambda node: _shareable_bytes)]
    if len(sizes) < len(nodes) or not min(sizes, default=0):
        return None
    has = [node.resources for node in nodes]
    cpus, host = (min(n.get(name, 0) / n["GPU"] for n in has) for name in ("CPU", "memory"))
    return Gpus(int(sum(node["GPU"] for node in has)), min(sizes), cpus, host)


def _shareable_bytes() -> int:
    """Of this node's smallest GPU, or 0. Unlike a framework, NVML takes none of its memory."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        if all(
            pynvml.nvmlDeviceGetComputeMode(c) == pynvml.NVML_COMPUTEMODE_DEFAULT for c in cards
        ):
            return min((pynvml.nvmlDeviceGetMemoryInfo(card).total for card in cards), default=0)
    return 0


class GpuSharing:
    """An executor that has another run each step on a part of a GPU, where that is enough."""

    def __init__(
        self,
        executor: Executor,
        find: Callable[[], Gpus | None],
        most_concurrent: int | None = None,
    ) -> None:
        self._executor, self._most, self._find = executor, most_concurrent, find
        self._sharing: dict[str, tuple[Task, int]] = {}
        """As each was submitted, which is how it is tried alone."""
        self._notes: dict[str, Note] = {}
        self._ran_out: set[str] = set()
        self._peaks: dict[str, int | None] = {}
        self._interrupted = False

    def start(self) -> None:
        self._executor.start()

    def submit(self, task: Task, concurrent_steps: int) -> None:
        rivals = min(concurrent_steps, self._most or concurrent_steps)
        if rivals > 1 and _may_share(task) and self._gpus and (peak := self._peak(task)):
            sharers, key = self._gpus.sharers(peak, rivals), task.key.digest
            if sharers > 1:
                self._sharing[key] = task, concurrent_steps
                room = self._gpus.bytes // sharers - CONTEXT_BYTES
                self._notes[key] = Note(f"has 1/{sharers} of a GPU, and may use {in_words(room)}")
                task = _on_a_part(task, sharers, room / self._gpus.bytes)
        self._executor.submit(task, concurrent_steps)

    def cancel(self, key: str) -> None:
        self._sharing.pop(key, None)
        self._notes.pop(key, None)
        self._executor.cancel(key)

    def interrupt(self) -> None:
        self._interrupted = True
        self._executor.interrupt()

    def poll(self, deliver: Deliver) -> None:
        self._executor.poll(partial(self._receive, deliver))
        while self._ran_out:
            if submitted := self._sharing.pop(self._ran_out.pop(), None):
                self._executor.submit(*submitted)

    @cached_property
    def _gpus(self) -> Gpus | None:
        return self._find()

    def _peak(self, task: Task) -> int | None:
        """Trials that differ only in their seed have one."""
        planned, types = task.planned, {name: record.type for name, record in task.inputs.items()}
        if (asked := repr((planned.step, planned.setting.backend, types))) not in self._peaks:
            with located(planned.place):
                self._peaks[asked] = planned.step.peak_bytes(planned.setting, types)
        return self._peaks[asked]

    def _receive(self, deliver: Deliver, key: str, news: Event | Record | PlaitError) -> None:
        if key in self._sharing and not self._interrupted and _has_run_out(news):
            self._ran_out.add(key)
            deliver(key, Progress(0, 0))  # Until it runs again, it has nothing to save.
            deliver(key, Note("its part of the GPU was too little; trying again with a whole one"))
            return
        if isinstance(news, Record | PlaitError):
            self._sharing.pop(key, None)
        deliver(key, news)
        if isinstance(news, Progress) and key in self._notes:
            deliver(key, self._notes.pop(key))


def _may_share(task: Task) -> bool:
    planned, step = task.planned, task.planned.step
    left_to_plait = step.uses_backend and planned.resources.gpus is None and step.team_size() == 1
    return left_to_plait and traits_of(planned.setting.backend).limit_memory is not None


def _on_a_part(task: Task, sharers: int, memory_share: float) -> Task:
    # Ray counts in ten-thousandths, and three of 0.3334 would not fit.
    resources = task.planned.resources.model_copy(update={"gpus": 10_000 // sharers / 10_000})
    planned = replace(task.planned, resources=resources)
    return replace(task, planned=planned, memory_share=memory_share)


def _has_run_out(news: object) -> bool:
    failed = isinstance(news, PlaitError) and not isinstance(news, Stopped)
    return failed and bool(_RAN_OUT.search(str(news)))
