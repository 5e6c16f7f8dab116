"""Runs trials to their end on Ray, with each logged to MLflow."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType

from plait.backends.selection import require
from plait.errors import located
from plait.pipelines.costing.admission import admit
from plait.pipelines.home import home
from plait.pipelines.plan import Plan
from plait.pipelines.scheduler import Scheduler
from plait.pipelines.store import Store
from plait.pipelines.sweep import Sweep
from plait.pipelines.trial import Observer, Trial
from plait.services import cluster
from plait.services.executor import RayExecutor
from plait.services.tracking.client import tracking_uri
from plait.services.tracking.parent import ParentRun
from plait.services.tracking.tracker import Tracker
from plait.services.tracking.writer import Writer


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a run as Ctrl-C does."""

    exit_status = 143


def open_store(plan: Plan) -> Store:
    return Store(home() / "store")


class _RunIndex(Observer):
    """Keeps the run index current, so that even a killed run's checkpoints can be found."""

    def on_state(self, trial: Trial, name: str) -> None:
        if trial.result.steps[name].checkpoints:
            trial.result.save()


class Launch(ExitStack):
    """Ray and MLflow for the length of a `with` block. Leaving it gives every run its status.

    A step's failure is left in its trial; only an interruption or a fault of the launch raises.
    """

    def __init__(self, plans: Sequence[Plan], sweep: Sweep | None = None) -> None:
        super().__init__()
        self._plans, self._sweep = plans, sweep
        if local := cluster.is_private(plans[0].manifest.cluster):
            _require_backends(plans)
        for plan in plans:
            admit(plan, local=local)

    def __enter__(self) -> Launch:
        plan = self._plans[0]
        store = open_store(plan)
        self._writer = Writer(tracking_uri(plan.manifest.tracking))
        self._parent = self._sweep and ParentRun(self._writer, self._sweep)
        # They unwind in reverse: statuses go out first, since a stopped job has only seconds left.
        self.enter_context(_sigterm_interrupts())
        self._scheduler = Scheduler(store, self.enter_context(RayExecutor(self._plans)))
        self.push(self._conclude)
        return self

    def run(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            tracker = Tracker(self._writer, trial, self._parent and self._parent.id)
            trial.observers += [tracker, _RunIndex()]
            self._scheduler.add(trial)
        self._scheduler.run()

    def stop(self, trial: Trial) -> None:
        self._scheduler.stop(trial)

    def _conclude(self, kind: object, error: BaseException | None, trace: object) -> None:
        trials = self._scheduler.trials
        killed = isinstance(error, KeyboardInterrupt)
        for trial in trials:
            trial.end("killed" if killed else "failed")
        if self._sweep and self._parent:
            failed = error or any(trial.errors for trial in trials)
            self._sweep.status = "killed" if killed else "failed" if failed else "finished"
            self._parent.close()
        try:
            self._writer.close()
        finally:
            for trial in trials:
                trial.result.save(trial.output)
            if self._sweep:
                self._sweep.save()
        failure = self._writer.failure
        if failure and not error and not any(failure in trial.errors for trial in trials):
            raise failure


def _require_backends(plans: Sequence[Plan]) -> None:
    steps = (planned for plan in plans for planned in plan.steps.values())
    for choice in {planned.setting.backend for planned in steps if planned.step.uses_backend}:
        with located("backend"):
            require(choice)


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
