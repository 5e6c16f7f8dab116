"""Runs steps as Ray tasks. Ray starts only when the first step needs it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plait.errors import PlaitError, StepError
from plait.ops.registry import user_ops
from plait.pipelines.context import Event, Note
from plait.pipelines.execution import Task
from plait.pipelines.home import home
from plait.pipelines.plan import Plan
from plait.pipelines.store import Record
from plait.services import cluster
from plait.services.resources import Amounts, refuse_impossible, request_for

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Attempt:
    task: Task
    request: dict[str, float]
    deaths: int = 0


class RayExecutor(ExitStack):
    """Leaving its `with` block cancels what still runs, and stops Ray if it started Ray."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        super().__init__()
        self._plans, self._settings = plans, plans[0].manifest.cluster
        self._running: dict[Any, _Attempt] = {}
        self._mailbox: Any = None
        self._refusal: PlaitError | None = None

    def start(self) -> None:
        if self._refusal:
            raise self._refusal
        if self._mailbox is None:
            try:
                self._connect()
            except PlaitError as error:
                self._refusal = error
                raise

    def submit(self, task: Task, rivals: int) -> None:
        self._launch(_Attempt(task, request_for(task.planned, self._nodes(), rivals)))

    def cancel(self, key: str) -> None:
        import ray

        for ref in [r for r, attempt in self._running.items() if attempt.task.key.digest == key]:
            del self._running[ref]
            ray.cancel(ref, force=True)

    def poll(self) -> Iterator[tuple[str, Event | Record | PlaitError]]:
        import ray

        done, _ = ray.wait(list(self._running), timeout=_POLL_SECONDS)
        if done:
            done, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
        for key, letter in ray.get(self._mailbox.drain.remote()):
            yield key, ray.cloudpickle.loads(letter)
        for ref in done:
            attempt = self._running.pop(ref)
            try:
                news = ray.get(ref)
            except ray.exceptions.RayError as error:
                news = self._after_death(attempt, error)
            if isinstance(news, PlaitError):
                news.place = news.place or attempt.task.planned.place
            yield attempt.task.key.digest, news

    def _connect(self) -> None:
        private = cluster.is_private(self._settings)
        variables = {"PLAIT_HOME": str(home())}
        if private:  # Its workers inherit the stand-in HOME of the head.
            variables["HOME"] = str(Path.home())
        self.enter_context(cluster.connected(self._settings))
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from plait.services import worker

        nodes = self._nodes()
        for planned in (planned for plan in self._plans for planned in plan.steps.values()):
            refuse_impossible(planned, request_for(planned, nodes, 1), nodes)
        imports = dict.fromkeys(name for plan in self._plans for name in plan.manifest.imports)
        self._surroundings = worker.Surroundings(
            os.getcwd(), variables, tuple(sys.path), tuple(imports)
        )
        # Retries are made here rather than by Ray, so that the user hears of them.
        self._run_task = ray.remote(max_retries=0, max_calls=0)(worker.run_task)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        mailbox = ray.remote(worker.Mailbox)
        self._mailbox = mailbox.options(
            num_cpus=0, scheduling_strategy=here, max_restarts=-1, max_task_retries=-1
        ).remote()
        self.callback(self._cancel_all)

    def _launch(self, attempt: _Attempt) -> None:
        import ray

        request = dict(attempt.request)
        cpus = request.pop("CPU")
        options = {"num_cpus": cpus, "num_gpus": request.pop("GPU", 0)}
        options["memory"] = request.pop("memory", 0)
        packed = ray.cloudpickle.dumps((attempt.task, user_ops()))
        ref = self._run_task.options(
            name=attempt.task.planned.name, resources=request, **options
        ).remote(self._surroundings, max(1, int(cpus)), packed, self._mailbox)
        self._running[ref] = attempt

    def _after_death(self, attempt: _Attempt, error: Exception) -> Note | StepError:
        cause = str(error).strip().splitlines()[0]
        if attempt.deaths >= self._settings.retries:
            return StepError(f"its process died {attempt.deaths + 1} time(s): {cause}")
        self._launch(replace(attempt, deaths=attempt.deaths + 1))
        return Note(f"its process or node died; starting attempt {attempt.deaths + 2}")

    def _nodes(self) -> list[Amounts]:
        import ray

        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def _cancel_all(self) -> None:
        import ray

        for ref in self._running:
            ray.cancel(ref, force=True)
        ray.kill(self._mailbox)
