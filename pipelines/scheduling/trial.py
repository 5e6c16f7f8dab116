"""One plan on its way to a result, and those who watch it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from plait.errors import PlaitError
from plait.pipelines.context import CheckpointsAt, Event, Metrics, Note, Waiting
from plait.pipelines.planning.metric_names import MetricNames
from plait.pipelines.planning.plan import Plan, check_best, check_milestones
from plait.pipelines.store import Record
from plait.pipelines.store.run_index import run_id_in
from plait.pipelines.store.run_model import MAIN_BENCHMARK
from plait.pipelines.store.runs import RunResult, State, Status, StepResult


class Observer:
    """A display or a tracker. It is called on the scheduler's thread, so it must not block."""

    def on_launch(self, trial: Trial) -> None:
        """Before the trial's first task goes out. A tracker gives the trial its run id by now."""

    def on_state(self, trial: Trial, name: str) -> None:
        """A step's state has changed. If it has an artifact, `trial.records` has it."""

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        """Each point of a series comes once, live or replayed, under its name in the run."""

    def on_end(self, trial: Trial) -> None:
        """The trial has its final status."""


class Trial:
    """One run of a plan: the state of its steps, its records and its result so far."""

    def __init__(self, plan: Plan, output: Path | None = None, varied: Sequence[str] = ()) -> None:
        """`output` is for its `result.json`; `varied` sets it apart from the rest of a sweep."""
        check_best(plan)
        check_milestones(plan)
        self.plan, self.output, self.varied = plan, output, tuple(varied)
        self.observers: list[Observer] = []
        steps = {name: StepResult(planned.step.op) for name, planned in plan.steps.items()}
        self.result = RunResult(steps=steps, model=plan.model)
        for step in (planned.step for planned in plan.steps.values()):
            for field in step.runs:
                if run := run_id_in(str(attrgetter(field)(step))):
                    self.result.uses.append(run)
                    if field == step.resume_field:
                        self.result.resumed_from = run
        self.metric_names = MetricNames(plan)
        self.records: dict[str, Record] = {}
        self.errors: list[PlaitError] = []
        self._open = set(plan.steps)
        self._told: set[object] = set()
        self._held: list[tuple[str, str, float]] = []
        """Results that wait for the main benchmark, which has the first claim on their names."""

    @property
    def running(self) -> bool:
        return self.result.status == "running"

    def tell(self, name: str, event: Event) -> None:
        """Pass an event on, unless a retry or a replay has brought it again."""
        has_begun = name not in self.records and not isinstance(event, Waiting)
        if self.result.steps[name].state == "waiting" and has_begun:
            self._change(name, "running")
        if isinstance(event, CheckpointsAt):
            self.result.steps[name].checkpoints = event.address
        if isinstance(event, Metrics):
            if event.step is None:
                return  # Results count only once the artifact is stored.
            values = {self.metric_names.of(name, k): v for k, v in event.values.items()}
            event = replace(event, values=values)
        if isinstance(event, Metrics | Note) and not isinstance(event, Waiting):
            mark = (name, event.text if isinstance(event, Note) else (event.step, *event.values))
            if mark in self._told:
                return
            self._told.add(mark)
        for observer in self.observers:
            observer.on_event(self, name, event)

    def succeed(self, name: str, record: Record, state: State, path: str) -> None:
        self.records[name] = record
        for update, values in record.series:
            self.tell(name, Metrics(values, update))
        for text in record.notes:
            self.tell(name, Note(text))
        step = self.result.steps[name]
        step.path, step.checkpoints = path, None
        step.seconds = round(record.seconds, 3) if state == "ran" else 0.0
        for key, value in record.metrics.items():
            key = self.metric_names.of(name, key)
            if MAIN_BENCHMARK in self._open and self.metric_names.may_be_benchmarks(name, key):
                self._held.append((name, key, value))
            else:
                self._add_result(name, key, value)
        self._close(name, state)

    def fail(self, name: str, error: PlaitError) -> None:
        """Steps that do not need this one go on."""
        self.errors.append(error)
        self.result.steps[name].error = str(error)
        self._close(name, "failed")
        doomed = list(self.plan.dependents[name])
        while doomed:
            if (later := doomed.pop(0)) in self._open:
                self._close(later, "skipped")
                doomed += self.plan.dependents[later]

    def end(self, status: Status) -> None:
        if not self.running:
            return
        self.result.status = status
        for name in [name for name in self.plan.steps if name in self._open]:
            self._open.remove(name)
            cut_short = self.result.steps[name].state == "running" and status != "stopped"
            self._change(name, "failed" if cut_short else "skipped")
        for observer in self.observers:
            observer.on_end(self)

    def _add_result(self, name: str, key: str, value: float) -> None:
        metrics = self.result.metrics
        metrics[f"{name}/{key}" if key in metrics else key] = value

    def _close(self, name: str, state: State) -> None:
        self._open.remove(name)
        self._change(name, state)
        if not self._open:
            self.end("failed" if self.errors else "finished")

    def _change(self, name: str, state: State) -> None:
        self.result.steps[name].state = state
        while self._held and MAIN_BENCHMARK not in self._open:
            self._add_result(*self._held.pop(0))
        for observer in self.observers:
            observer.on_state(self, name)
