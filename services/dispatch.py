"""Starts, watches and cancels the Ray task of each attempt at a step."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from plait.backends.selection import traits_of
from plait.ops.registry import user_ops
from plait.pipelines.planning.plan import PlannedStep
from plait.pipelines.scheduling.scheduler import Deliver
from plait.services import worker, worker_group
from plait.services.attempts import Attempt, Outcome, WorkerDied
from plait.services.events import EventQueue
from plait.services.placement import StepNeeds
from plait.services.processes import starting_variables
from plait.services.runtime import RuntimeEnvironment, TaskSpec

_POLL_SECONDS = 0.4
_WARM_UP_SECONDS = 15
# Ray Train's controller outlives its launcher for a moment, and may yet reserve its workers.
_RELEASE_SECONDS = 10


class Dispatcher:
    """A launch's running Ray tasks. It needs a connection, and leaves retries to its caller."""

    def __init__(self, runtime: RuntimeEnvironment) -> None:
        self._runtime = runtime
        self.running: dict[Any, Attempt] = {}
        """By the reference to each one's outcome."""
        self._unreleased: dict[str, float] = {}
        """When each attempt with a worker group came to its end."""
        self._warming: Any = None
        self._run_task = ray.remote(max_retries=0, max_calls=0)(worker.run_task)
        # Ray takes `max_calls` only here, and keeps one value for each function.
        self._run_on_device = ray.remote(max_retries=0, max_calls=1)(worker.run_task_on_device)
        # Ray ignores a soft affinity for an actor without resources, and picks a node at random.
        # That node could then not be drained, and its loss would lose events.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        beside_driver = {"num_cpus": 0, "scheduling_strategy": here}
        self._run_group = ray.remote(max_retries=0, **beside_driver)(worker_group.run)
        # Its calls would bury the steps among the tasks in Ray's dashboard.
        lasting = {"max_restarts": -1, "max_task_retries": -1, "enable_task_events": False}
        self._events = ray.remote(**lasting, **beside_driver)(EventQueue).remote()

    def warm_up(self, steps: Iterable[PlannedStep]) -> None:
        """Start the process of the first step that needs a backend on the CPU."""
        for planned in steps:
            alone = planned.step.team_size() == 1
            if starting_variables(planned) and alone and not _has_device(planned):
                warm = ray.remote(num_cpus=0, max_retries=0, **_process_for(planned))
                self._warming = warm(worker.warm_up).remote(self._runtime, planned.setting.backend)
                return

    def start(self, attempt: Attempt) -> None:
        planned, attempt = (
            attempt.task.planned,
            replace(attempt, id=uuid.uuid4().hex, nodes=frozenset()),
        )
        large = self._runtime.large_inputs and self._runtime.large_inputs.for_step(planned)
        runtime = replace(self._runtime, code=planned.code, large_inputs=large)
        payload = cloudpickle.dumps((attempt.task, user_ops()))
        threads, needs = max(1, int(attempt.cpus)), StepNeeds.of(planned)
        spec = TaskSpec(runtime, threads, attempt.key, payload, self._events, needs)
        if attempt.workers == 1:
            ref = self._start_alone(attempt, spec)
        else:
            group = worker_group.WorkerGroup(
                id=attempt.id,
                size=attempt.workers,
                request=attempt.request,
                nccl=traits_of(planned.setting.backend).nccl,
                variables=starting_variables(planned),
                selector=attempt.selector,
            )
            ref = self._run_group.options(name=attempt.task.label).remote(spec, group)
        self.running[ref] = attempt

    def poll(self, deliver: Deliver, stopping: set[str]) -> Iterator[tuple[Attempt, Outcome]]:
        """Wait a moment, deliver the events so far, and give each attempt that has ended.

        `stopping` has the keys of steps, and the ids of nodes, whose work is to be saved and ended.
        """
        self._release_groups()
        refs = list(self.running)
        if not refs:  # All wait for their turn.
            time.sleep(_POLL_SECONDS)
        ended, _ = ray.wait(refs, timeout=_POLL_SECONDS)
        if ended:
            ended, _ = ray.wait(refs, num_returns=len(refs), timeout=0)
        events, seen = ray.get(self._events.drain.remote(stopping))
        for ref, attempt in self.running.items():
            if nodes := seen.get(attempt.key):
                self.running[ref] = replace(attempt, nodes=attempt.nodes | nodes)
        for key, event in events:
            deliver(key, cloudpickle.loads(event))
        for ref in ended:
            if ref in self.running:  # Its own last events may have had it cancelled.
                try:
                    outcome = ray.get(ref)
                except ray.exceptions.RayError as error:
                    outcome = WorkerDied(str(error))
                yield self._forget(ref), outcome

    def cancel(self, key: str) -> None:
        for ref, attempt in list(self.running.items()):
            if attempt.key == key:
                # A lone worker is not forced, so that it cleans up and stays warm.
                ray.cancel(ref, force=attempt.workers > 1)
                self._forget(ref)

    def close(self) -> None:
        for ref in list(self.running):
            ray.cancel(ref, force=True)
            self._forget(ref)
        self._release_groups()
        ray.kill(self._events)

    def _start_alone(self, attempt: Attempt, spec: TaskSpec) -> Any:
        planned, custom = attempt.task.planned, dict(attempt.request)
        cpus, gpus, memory = (custom.pop(name, 0) for name in ("CPU", "GPU", "memory"))
        process = _process_for(planned)
        if process and self._warming:  # Otherwise Ray would start another process, and a cold one.
            ray.wait([self._warming], timeout=_WARM_UP_SECONDS)
            self._warming = None
        run = self._run_on_device if _has_device(planned) else self._run_task
        resources = {"num_cpus": cpus, "num_gpus": gpus, "memory": memory, "resources": custom}
        options = {
            "name": attempt.task.label,
            "label_selector": attempt.selector,
            **resources,
            **process,
        }
        return run.options(**options).remote(spec)

    def _forget(self, ref: Any) -> Attempt:
        attempt = self.running.pop(ref)
        if attempt.workers > 1:
            self._unreleased[attempt.id] = time.monotonic()
        return attempt

    def _release_groups(self) -> None:
        if self._unreleased:
            worker_group.release(self._unreleased)
        recent = time.monotonic() - _RELEASE_SECONDS
        self._unreleased = {id: when for id, when in self._unreleased.items() if when > recent}


def _has_device(planned: PlannedStep) -> bool:
    """Whether it is given a GPU or a TPU."""
    asked, backend = planned.resources, planned.setting.backend
    by_backend = planned.step.uses_backend and backend.device_kind != "cpu"
    return bool(by_backend or asked.gpus or asked.custom.get("TPU"))


def _process_for(planned: PlannedStep) -> dict[str, Any]:
    """Ray gives a task a used process only if that was started with the same variables."""
    variables = starting_variables(planned)
    if _has_device(planned):  # So never one in which a step without a device started a framework.
        variables = {**variables, "PLAIT_DEVICE_WORKER": "1"}
    return {"runtime_env": {"env_vars": variables}} if variables else {}
