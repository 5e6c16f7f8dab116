"""Tries steps on Ray, and decides whether they are tried again."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from plait.errors import PlaitError, StepError, Stopped
from plait.pipelines.context import Note, Progress
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.scheduling.scheduler import Deliver
from plait.pipelines.store import Record, Store
from plait.services import cluster
from plait.services.attempts import Attempt, NoRoom, Outcome, UnfitNode, WorkerDied
from plait.services.launcher import current_user, ray_job
from plait.services.resources import request_for

if TYPE_CHECKING:
    from plait.services.dispatch import Dispatcher
    from plait.services.placement import Node, Placement
    from plait.services.queueing import StepQueue

_LAST_LINES = 12


class RayExecutor(ExitStack):
    """The scheduler's executor on Ray, which is imported only when the first step needs it.

    Leaving its `with` block cancels what still runs, and stops Ray if it started Ray.
    """

    _dispatcher: Dispatcher
    _placement: Placement
    _queue: StepQueue

    def __init__(self, plans: Sequence[Plan], store: Store) -> None:
        super().__init__()
        self._plans, self._store = plans, store
        self._settings = plans[0].manifest.cluster
        self._notes: deque[tuple[str, Note]] = deque()
        self._connected = self._interrupted = False
        self._refusal: PlaitError | None = None

    def start(self) -> None:
        if self._refusal:
            raise self._refusal
        if not self._connected:
            try:
                self._connect()
            except PlaitError as error:
                self._refusal = error
                raise

    @property
    def nodes(self) -> list[Node]:
        """Once it has started."""
        return self._placement.nodes

    def submit(self, task: Task, concurrent_steps: int) -> None:
        sharers = self._queue.sharers(task, concurrent_steps)
        request = request_for(task.planned, self._placement.resources_for(task.planned), sharers)
        self._queue.add(Attempt(task, sharers, request, request["CPU"]))

    def cancel(self, key: str) -> None:
        self._queue.remove(key)
        self._dispatcher.cancel(key)

    def interrupt(self) -> None:
        self._interrupted = True

    def poll(self, deliver: Deliver) -> None:
        dispatcher, placement = self._dispatcher, self._placement
        placement.refresh()
        for attempt in self._queue.admit(dispatcher.running.values()):
            dispatcher.start(attempt)
        while self._notes:
            deliver(*self._notes.popleft())
        everything = {attempt.key for attempt in dispatcher.running.values()}
        stopping = everything if self._interrupted else self._queue.giving_way | placement.draining
        for attempt, outcome in dispatcher.poll(deliver, stopping):
            news = self._conclude(attempt, outcome)
            if isinstance(news, PlaitError):
                news.place = news.place or attempt.task.planned.place
            elif isinstance(news, Note):
                deliver(attempt.key, Progress(0, 0))  # Until it runs again, it has nothing to save.
            deliver(attempt.key, news)

    def _connect(self) -> None:
        private, folder = cluster.is_private(self._settings), os.getcwd()
        self.enter_context(cluster.connected(self._settings))
        from plait.services.dispatch import Dispatcher
        from plait.services.nodes import prepare_nodes
        from plait.services.placement import Placement
        from plait.services.queueing import SharedQueue, StepQueue

        self._placement = Placement(private=private)
        runtime = prepare_nodes(self._plans, self._store, self._placement, folder)
        self._dispatcher = Dispatcher(runtime)
        self.callback(self._dispatcher.close)
        queueing = self._placement, self._settings.max_concurrent, self._tell
        self._queue = StepQueue(*queueing) if private else SharedQueue(*queueing, self._owner())
        self.callback(self._queue.close)
        self._connected = True
        if private:
            self._dispatcher.warm_up(self._plans[0].steps.values())

    def _tell(self, key: str, note: Note) -> None:
        self._notes.append((key, note))

    def _owner(self) -> str:
        what = self._plans[0].name + " sweep" * (len(self._plans) > 1)
        return f"{current_user()}'s {what}" + (f" (job {job})" if (job := ray_job()) else "")

    def _conclude(self, attempt: Attempt, outcome: Outcome) -> Note | Record | PlaitError:
        """Retries are made here rather than by Ray, so that the user hears of them."""
        if isinstance(outcome, NoRoom):
            self._queue.add(attempt)
            return Note("waiting until the cluster has room for all of its workers")
        if isinstance(outcome, UnfitNode):
            return self._avoid(attempt, outcome)
        if isinstance(outcome, Stopped) and not self._interrupted:
            gave_way = attempt.key in self._queue.giving_way
            self._queue.giving_way.discard(attempt.key)
            self._queue.add(attempt)
            cause = "it has made room" if gave_way else "its process or node was told to end"
            return Note(f"{cause}; going on from its last checkpoint")
        if not isinstance(outcome, WorkerDied):
            return outcome
        summary, details = _first_and_last_lines(outcome.cause)
        if self._interrupted:
            return Stopped(f"its process died before it had saved: {summary}")
        deaths = attempt.deaths + 1
        if deaths > self._settings.retries:
            message = f"its process died {deaths} time(s): {summary}"
            return StepError(message, hint="\n  ".join(details))
        self._queue.add(replace(attempt, deaths=deaths))
        cause = " ... ".join([summary, *details[-1:]])
        return Note(f"its process or node died; starting attempt {deaths + 1} ({cause})")

    def _avoid(self, attempt: Attempt, unfit: UnfitNode) -> Note | PlaitError:
        planned = attempt.task.planned
        self._placement.rule_out(planned, unfit.node, unfit.message)
        try:
            self._placement.refuse_impossible(planned)
        except PlaitError as refusal:
            return refusal
        self._queue.add(attempt)
        return Note(f"going to another node than {unfit.message}")


def _first_and_last_lines(text: str) -> tuple[str, list[str]]:
    """Ray puts the cause in the first line of an error, and NCCL in the last."""
    first, *rest = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    return first, rest[-_LAST_LINES:]
