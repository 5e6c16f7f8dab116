"""When each of a launch's attempts goes to Ray, and what its user is told meanwhile."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import ray

from plait.pipelines.context import Note, Waiting
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.scheduling.unfinished import begun_by
from plait.services import ray_internals
from plait.services.attempts import Attempt
from plait.services.fair_share import Claim, Contention, added
from plait.services.placement import Placement
from plait.services.resources import in_words, request_for, room_for, shortfall

GIVE_WAY_SECONDS = 30
"""How long a launch waits before another interrupts a training for it."""
_QUIET_SECONDS = 2
_STALE_SECONDS = 60

Tell = Callable[[str, Note], None]


class StepQueue:
    """On a private cluster. Ray itself queues lone workers, but a group is costly to keep idle."""

    def __init__(self, placement: Placement, most: int | None, tell: Tell) -> None:
        self._placement, self._most, self._tell = placement, most, tell
        self._waiting: dict[str, Attempt] = {}
        self.giving_way: set[str] = set()
        """The keys of the trainings that are asked to save, and to queue again."""

    def sharers(self, task: Task, concurrent_steps: int) -> int:
        """Among how many steps the CPUs are to be divided."""
        return min(concurrent_steps, self._most or concurrent_steps)

    def add(self, attempt: Attempt) -> None:
        self._waiting[attempt.key] = attempt

    def remove(self, key: str) -> None:
        self._waiting.pop(key, None)

    def admit(self, running: Collection[Attempt]) -> Iterator[Attempt]:
        """Those that are to start now. The caller adds each to `running`."""
        for attempt in list(self._waiting.values()):
            if self._is_full(running):
                break
            if placed := self._placed(self._resized(attempt), running):
                del self._waiting[attempt.key]
                if lacking := self._shortfall(placed):
                    self._tell(attempt.key, Waiting(lacking))
                yield placed

    def close(self) -> None:
        """The launch is over."""

    def _is_full(self, running: Collection[Attempt]) -> bool:
        return self._most is not None and len(running) >= self._most

    def _placed(self, attempt: Attempt, running: Collection[Attempt]) -> Attempt | None:
        """None if it has to wait."""
        if attempt.workers == 1 or not running:
            return attempt
        wanted = added(each.need for each in (attempt, *running))
        total = added(node.resources for node in self._placement.nodes)
        return attempt if all(wanted[name] <= total[name] for name in attempt.request) else None

    def _resized(self, attempt: Attempt) -> Attempt:
        """For the nodes that there are now."""
        planned = attempt.task.planned
        nodes = self._placement.resources_for(planned)
        request = request_for(planned, nodes, attempt.concurrent_steps)
        return replace(attempt, request={**request, "CPU": min(request["CPU"], attempt.cpus)})

    def _shortfall(self, attempt: Attempt) -> str | None:
        planned = attempt.task.planned
        return shortfall(planned, attempt.request, self._placement.resources_for(planned))


class SharedQueue(StepQueue):
    """On a cluster that others use too. Launches leave their claims in Ray's key-value store."""

    def __init__(self, placement: Placement, most: int | None, tell: Tell, owner: str) -> None:
        super().__init__(placement, most, tell)
        self._id = f"{ray.get_runtime_context().get_job_id()}-{uuid.uuid4().hex}"
        self._claim = Claim(owner=owner)
        self._queued_at: dict[str, float] = {}
        self._said: dict[str, frozenset[str]] = {}
        self._gave_way = 0.0
        self._look()

    def sharers(self, task: Task, concurrent_steps: int) -> int:
        """A training that goes on needs the threads that it had, to reach the same bits."""
        self._look()
        if self._others and task.planned.step.resumes() and begun_by(task.store, task.key.digest):
            return concurrent_steps
        return concurrent_steps * (1 + len(self._others))

    def add(self, attempt: Attempt) -> None:
        if not self._waiting:
            self._had_a_turn()
        self._queued_at[attempt.key] = time.time()
        self._said.pop(attempt.key, None)
        super().add(attempt)

    def admit(self, running: Collection[Attempt]) -> Iterator[Attempt]:
        self._look()
        for attempt in super().admit(running):
            self._had_a_turn()
            yield attempt
        contention = self._contention(running)
        waiting = [] if self._is_full(running) else list(map(self._resized, self._waiting.values()))
        for attempt in waiting:
            self._say_why(attempt, contention)
        first = next((each for each in waiting if not self._shortfall(each)), None)
        wish = {"written": time.time(), **(self._wish(first) if first else {})}
        ray_internals.post_claim(self._id, contention.own.model_copy(update=wish).model_dump_json())
        self._give_way(running, contention)

    def close(self) -> None:
        ray_internals.post_claim(self._id, None)

    def _look(self) -> None:
        self._others: list[Claim] = []
        for id, text in ray_internals.claims().items():
            claim = Claim.model_validate_json(text)
            age = time.time() - claim.written
            if age > _QUIET_SECONDS and not ray_internals.driver_lives(id.partition("-")[0]):
                ray_internals.post_claim(id, None)  # Its driver was killed.
            elif id != self._id and age < _STALE_SECONDS:
                self._others.append(claim)
        self._free = ray_internals.free_resources()
        nodes = (node.resources for node in self._placement.nodes)
        self._total = added([*nodes, *self._placement.to_come])

    def _had_a_turn(self) -> None:
        self._claim = self._claim.model_copy(update={"since": time.time()})

    def _contention(self, running: Collection[Attempt]) -> Contention:
        held = dict(added(attempt.need for attempt in running))
        return Contention(self._total, self._claim.model_copy(update={"held": held}), self._others)

    def _placed(self, attempt: Attempt, running: Collection[Attempt]) -> Attempt | None:
        """An autoscaler sees only the tasks that Ray has, so nodes that may come count as free."""
        planned, contention = attempt.task.planned, self._contention(running)
        unfit = self._placement.unfit_for(planned)
        if not running and self._shortfall(attempt):
            return replace(attempt, avoids=unfit)
        avoids = unfit | contention.reserved(attempt.need)
        ids = (node.id for node in self._placement.nodes if node.id not in avoids)
        free = [self._free.get(id, {}) for id in ids]
        fits = room_for(attempt.request, [*free, *self._placement.to_come]) >= attempt.workers
        if not (fits and contention.has_room(attempt.need)):
            return None
        for _ in range(attempt.workers):  # Ray's own count follows only in a moment.
            for node in [node for node in free if room_for(attempt.request, [node])][:1]:
                node |= {name: node.get(name, 0) - n for name, n in attempt.request.items()}
        return replace(attempt, avoids=avoids)

    def _wish(self, attempt: Attempt) -> dict[str, object]:
        nodes = self._placement.nodes_for(attempt.task.planned)
        ids = frozenset(node.id for node in nodes if room_for(attempt.request, [node.resources]))
        free = [self._free.get(id, {}) for id in ids]
        enough = {
            n for n in attempt.need if room_for({n: attempt.request[n]}, free) >= attempt.workers
        }
        short = frozenset(attempt.need.keys() - enough or attempt.need)
        return {"wanted": attempt.need, "short": short, "nodes": ids}

    def _say_why(self, attempt: Attempt, contention: Contention) -> None:
        """Again only if another launch has come or gone."""
        others = frozenset(other.owner for other in self._others if other.held)
        is_due = time.time() - self._queued_at[attempt.key] > _QUIET_SECONDS
        if is_due and self._said.get(attempt.key) != others:
            self._said[attempt.key] = others
            why = f"waiting for {in_words(attempt.need)}: {contention.holders(attempt.need)}"
            self._tell(attempt.key, Waiting(self._shortfall(attempt) or why))

    def _give_way(self, running: Collection[Attempt], contention: Contention) -> None:
        """One training at a time and node by node, so that room for a large step comes together."""
        self.giving_way &= {attempt.key for attempt in running}
        if self.giving_way:
            self._gave_way = time.time()
        if time.time() - self._gave_way < _QUIET_SECONDS:  # The other may not have noticed yet.
            return
        trainings = (attempt for attempt in running if attempt.task.planned.step.resumes())
        for attempt in sorted(trainings, key=lambda attempt: sorted(attempt.nodes)):
            if other := contention.owed(
                attempt.need, attempt.nodes, time.time() - GIVE_WAY_SECONDS
            ):
                self.giving_way.add(attempt.key)
                self._tell(attempt.key, Note(f"saving, to make room for {other.owner}"))
                return
