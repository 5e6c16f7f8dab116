"""Slow work that every worker does on a thread of its own, while none waits in a collective.

A collective times out, and only one thread may make them. So the thread that trains makes those
of the other too, and only once every worker has come to them.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import TypeVar

from plait.backends.process_group import ProcessGroup
from plait.errors import PlaitError, StepError

T = TypeVar("T")

_BUSY, _GATHERS, _DONE = b"", b"gathers", b"done"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


class Background(ProcessGroup):
    """Runs one job at a time. To that job, it is the group of all workers' jobs."""

    def __init__(self, team: ProcessGroup) -> None:
        self._team, self.rank, self.size = team, team.rank, team.size
        self._job: Future[object] | None = None
        self._request: tuple[bytes, Future[list[bytes]]] | None = None
        self._lock, self._abandoned = threading.Lock(), False

    def start(self, job: Callable[[], object]) -> None:
        assert not self._job, "the job before has not been waited for"
        self._job = outcome = Future[object]()

        def run() -> None:
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

        # Unlike a pool's thread, it does not hold up a process that is told to leave at once.
        threading.Thread(target=run, name="plait-background", daemon=True).start()

    def poll(self) -> bool:
        """Collective. Whether all jobs have ended. If one has failed, every worker raises."""
        if not (job := self._job):
            return True
        error = job.exception() if (done := job.done()) else None
        state = _described(error) if error else _DONE if done else self._progress()
        states = self._team.gather(state)
        if failures := [each for each in states if each not in (_BUSY, _GATHERS, _DONE)]:
            self.abandon()
            message, hint = json.loads(failures[0])
            raise error or StepError(message, hint=hint)
        if all(each == _DONE for each in states):
            self._job = None
        elif self._request and all(each == _GATHERS for each in states):
            (message, answer), self._request = self._request, None
            answer.set_result(self._team.gather(message))
        return not self._job

    def wait(self) -> None:
        """Collective."""
        pause = _FIRST_PAUSE
        while not self.poll():
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)

    def abandon(self) -> None:
        """The job ends at its next collective."""
        with self._lock:
            self._job, self._abandoned = None, True
            if self._request:
                self._request[1].cancel()

    def gather(self, message: bytes) -> list[bytes]:
        answer = Future[list[bytes]]()
        with self._lock:
            if self._abandoned:
                raise CancelledError
            if self.size == 1:
                return [message]
            self._request = message, answer
        return answer.result()

    def broadcast(self, message: bytes) -> bytes:
        return self.gather(message if self.is_rank_zero else b"")[0]

    def _progress(self) -> bytes:
        return _GATHERS if self._request else _BUSY


def patiently(team: ProcessGroup, work: Callable[[ProcessGroup], T]) -> T:
    """Collective. The result of `work`, once all workers have theirs, however long that takes."""
    if team.size == 1:
        return work(team)
    background, results = Background(team), list[T]()
    background.start(lambda: results.append(work(background)))
    background.wait()
    return results[0]


def _described(error: BaseException) -> bytes:
    if isinstance(error, PlaitError):
        return json.dumps([error.message, error.hint]).encode()
    return json.dumps([f"{type(error).__name__}: {error}", ""]).encode()
