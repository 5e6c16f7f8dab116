"""Refuses a training that cannot fit, now that its device and its real sizes are known."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass

from plait.backends.interface import Backend
from plait.backends.learner import Learner, MicroBatches
from plait.backends.memory import host_capacity
from plait.backends.process_group import ProcessGroup
from plait.pipelines.training.budget import Budget, Capacity


def capacity_of(backend: Backend, team: ProcessGroup) -> Capacity:
    """Collective. Workers on one host each take only their part of it."""
    host = socket.gethostname().encode()
    neighbours = team.gather(host).count(host)
    device = None if backend.traits.host_memory else backend.capacity()
    return Capacity.of(backend.traits, host_capacity() // neighbours, device)


@dataclass(frozen=True)
class Admission:
    """The prediction is of eager code. Where that does not fit, compiled code is measured."""

    budget: Budget
    rows: int
    capacity: Capacity

    def before_loading(self) -> None:
        if self._checks and (refusal := self.budget.refusal(self.rows, self.capacity)):
            raise refusal

    def before_training(self, learner: Learner, micro_batches: Callable[[], MicroBatches]) -> None:
        if self._in_doubt and (needed := learner.compiled_bytes(micro_batches()[0])):
            memory, worker = self.budget.memory(self.rows), self.budget.worker
            adds_up = self.rows < self.budget.share or worker.replicas > 1
            needed += memory.gradients * adds_up + memory.host * worker.on_host
            self._refuse_above(needed, "by the compiler's account")

    def after_first_update(self, peak: int) -> None:
        """A stated size is all that can be left to refuse it by, since the update has run."""
        if self._in_doubt and self.budget.settings.memory_gb and not self.budget.asks_compiler:
            self._refuse_above(peak, "in its first update")

    @property
    def _checks(self) -> bool:
        return self.budget.settings.check_memory

    @property
    def _in_doubt(self) -> bool:
        room = self.budget.room(self.capacity)
        return self._checks and room is not None and self.budget.memory(self.rows).peak > room

    def _refuse_above(self, needed: int, how: str) -> None:
        if refusal := self.budget.refusal_of(needed, how, self.rows, self.capacity):
            raise refusal
