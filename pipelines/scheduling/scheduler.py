"""Runs plans: each step as soon as its inputs exist, and each distinct key once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol, TypeAlias

from plait.errors import PlaitError, Stopped
from plait.pipelines.artifacts import ArtifactType
from plait.pipelines.context import Event, Note, Progress
from plait.pipelines.planning.cache import key_of, users_declarations, users_tasks
from plait.pipelines.planning.cache_misses import KeyHistory
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.scheduling.trial import Trial
from plait.pipelines.scheduling.unfinished import TrainingOrigin, begun_by, predecessor
from plait.pipelines.store import Record, Store

Deliver: TypeAlias = Callable[[str, Event | Record | PlaitError], None]
"""Takes news by key: a task's events, and last its record or error."""


class Executor(Protocol):
    """Where tasks run: on Ray, or in this process."""

    def start(self) -> None:
        """Called before every submission, and never if all steps are cached."""

    def submit(self, task: Task, concurrent_steps: int) -> None:
        """`concurrent_steps` counts the backend steps that may want to run now, and this one."""

    def cancel(self, key: str) -> None:
        """No more news of the task is wanted."""

    def interrupt(self) -> None:
        """Ask the running tasks to save and stop. A signal handler calls it, so it sets a flag."""

    def poll(self, deliver: Deliver) -> None:
        """Let tasks go on for a while, and deliver their news."""


def task_for(plan: Plan, name: str, records: Mapping[str, Record], store: Store) -> Task:
    """The task of a step whose inputs are all among `records`."""
    planned = plan.steps[name]
    inputs = {key: records[source] for key, source in planned.inputs.items()}
    types: dict[str, ArtifactType] = {key: record.type for key, record in inputs.items()}
    digests = {key: record.digest for key, record in inputs.items()}
    key = key_of(planned, types, digests, plan.types[name])
    declared = users_declarations(planned, types) + users_tasks([*types.values(), plan.types[name]])
    return Task(planned, key, inputs, store, plan.manifest.cache, declarations=declared)


class Scheduler:
    """Takes trials through their steps, from the cache or by way of an executor."""

    def __init__(self, store: Store, executor: Executor) -> None:
        self.store, self.executor = store, executor
        self._history = KeyHistory(store.volume)
        self.trials: list[Trial] = []
        self._ready: deque[tuple[Trial, str]] = deque()
        self._waiting: dict[str, list[tuple[Trial, str]]] = {}
        self._made: dict[str, Record] = {}
        self._to_stop: list[Trial] = []
        self._unsaved: set[str] = set()
        """The keys of steps that keep checkpoints, and that have got somewhere."""
        self._interrupted = False

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if trial.errors:
            trial.end("failed")
        self._ready += [(trial, name) for name, p in trial.plan.steps.items() if not p.inputs]

    def stop(self, trial: Trial) -> None:
        """Give a trial up at the next opportunity. An observer may call this."""
        self._to_stop.append(trial)

    def interrupt(self) -> bool:
        """For a signal handler. True if there is work to save, after which `run` is interrupted."""
        self._interrupted = True
        self.executor.interrupt()
        return bool(self._unsaved)

    def run(self) -> None:
        while (self._ready or self._waiting) and not self._interrupted:
            self._start_ready()
            if self._waiting:
                self.executor.poll(self._receive)
            self._drop_stopped()
        if self._interrupted:
            self._wind_down()
            raise KeyboardInterrupt

    def _wind_down(self) -> None:
        for key in self._waiting.keys() - self._unsaved:
            self._cancel(key)
        while self._unsaved:
            self.executor.poll(self._receive)

    def _start_ready(self) -> None:
        while self._ready and not self._interrupted:
            trial, name = self._ready.popleft()
            try:
                if trial.running:
                    self._start(trial, name)
            except PlaitError as error:
                trial.fail(name, error)
            self._drop_stopped()

    def _receive(self, key: str, news: Event | Record | PlaitError) -> None:
        if key not in self._waiting:
            return  # The last words of a cancelled task.
        self._track_unsaved(key, news)
        if isinstance(news, Stopped):
            for trial, name in self._waiting.pop(key):
                trial.tell(name, Note(news.message))
        elif isinstance(news, Record):
            self._made[key] = news
            for order, (trial, name) in enumerate(self._waiting.pop(key)):
                mine = order == 0 and news.run_id == trial.result.run_id
                self._finish(trial, name, news, ran=mine)
        elif isinstance(news, PlaitError):
            for trial, name in self._waiting.pop(key):
                trial.fail(name, news)
        else:
            for trial, name in self._waiting[key]:
                trial.tell(name, news)
        self._drop_stopped()

    def _track_unsaved(self, key: str, news: Event | Record | PlaitError) -> None:
        trial, name = self._waiting[key][0]
        match news:
            case Record() | PlaitError() | Progress(total=0):
                self._unsaved.discard(key)
            case Progress() if trial.plan.steps[name].step.resume_field:
                self._unsaved.add(key)

    def _drop_stopped(self) -> None:
        while self._to_stop:
            self._to_stop.pop().end("stopped")
            for key, waiting in list(self._waiting.items()):
                waiting[:] = [(trial, name) for trial, name in waiting if trial.running]
                if not waiting:
                    self._cancel(key)

    def _cancel(self, key: str) -> None:
        del self._waiting[key]
        self._unsaved.discard(key)
        self.executor.cancel(key)

    def _start(self, trial: Trial, name: str) -> None:
        task = task_for(trial.plan, name, trial.records, self.store)
        key, step = task.key.digest, trial.result.steps[name]
        step.key = key
        if record := self._made.get(key) or task.cached():
            self._finish(trial, name, record, ran=False)
        elif key in self._waiting:
            self._waiting[key].append((trial, name))
        else:
            step.reason = self._why_it_runs(name, task)
            self._submit(trial, name, task)
        self._history.remember(name, task.key)

    def _why_it_runs(self, name: str, task: Task) -> str:
        if not task.cache:
            return "cache=false"
        stored = self.store.find(task.key.digest)
        lacking = task.planned.step.lacking(stored.facts) if stored else None
        return lacking or self._history.explain_miss(name, task.key)

    def _submit(self, trial: Trial, name: str, task: Task) -> None:
        step = task.planned.step
        origin, concurrent_steps = None, 0
        if step.resume_field:
            origin = TrainingOrigin.of(trial.plan, name, task.key, trial.records)
            if step.resumes():
                task = replace(task, inherits=predecessor(self.store, trial.plan, task.key, origin))
                if earlier := begun_by(self.store, task.inherits or task.key.digest):
                    trial.result.resumed_from = earlier
        if step.uses_backend:
            # Sizes are known by now, so a later step's mismatch is found before the long wait.
            trial.plan.retyped({done: record.type for done, record in trial.records.items()})
            checkpoints = self.store.address(task.key.digest, "checkpoints")
            trial.result.steps[name].checkpoints = checkpoints
            # Training keeps its share to the end, so it gives none up to a short step beside it.
            concurrent_steps = sum(_next_backend_steps(each, step.trains) for each in self.trials)
        self.executor.start()
        for observer in trial.observers:
            observer.on_launch(trial)
        if origin:
            origin.save(self.store, task.key, trial.result.run_id)
        label = f"{trial.result.name or trial.plan.name}: {name}"
        task = replace(task, run_id=trial.result.run_id, label=label)
        self.executor.submit(task, concurrent_steps)
        self._waiting[task.key.digest] = [(trial, name)]

    def _finish(self, trial: Trial, name: str, record: Record, *, ran: bool) -> None:
        trial.result.steps[name].key = record.key  # It is a new one if the step was run again.
        trial.succeed(name, record, "ran" if ran else "cached", self.store.address(record.key))
        for later in trial.plan.dependents[name]:
            if all(source in trial.records for source in trial.plan.steps[later].inputs.values()):
                self._ready.append((trial, later))


def _next_backend_steps(trial: Trial, only_training: bool) -> int:
    """How many of its unfinished backend steps wait for no other backend step."""
    behind: set[str] = set()
    count = 0
    for name, planned in trial.plan.steps.items():
        if behind.intersection(planned.inputs.values()):
            behind.add(name)
        elif planned.step.uses_backend and trial.result.steps[name].state in ("waiting", "running"):
            behind.add(name)
            count += planned.step.trains or not only_training
    return count
