"""Runs trials to their end on Ray, with each logged to MLflow."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import FrameType

from plait.backends.selection import require
from plait.errors import located
from plait.pipelines.home import home
from plait.pipelines.plan import Plan
from plait.pipelines.scheduler import Scheduler
from plait.pipelines.store import Store
from plait.pipelines.trial import Observer, Trial
from plait.services import cluster
from plait.services.executor import RayExecutor
from plait.services.tracking.client import tracking_uri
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


def launch(trials: Sequence[tuple[Trial, Path | None]]) -> None:
    """Each trial comes with the folder for its `result.json`.

    A step's failure is left in its trial; only an interruption or a fault of the launch raises.
    """
    plans = [trial.plan for trial, _ in trials]
    if cluster.is_private(plans[0].manifest.cluster):
        _require_backends(plans)
    writer = Writer(tracking_uri(plans[0].manifest.tracking))
    try:
        with _sigterm_interrupts(), closing(writer), RayExecutor(plans) as executor:
            scheduler = Scheduler(open_store(plans[0]), executor)
            for trial, _ in trials:
                trial.observers += [Tracker(writer, trial), _RunIndex()]
                scheduler.add(trial)
            try:
                scheduler.run()
            except BaseException as error:
                for trial, _ in trials:
                    trial.end("killed" if isinstance(error, KeyboardInterrupt) else "failed")
                raise
    finally:
        for trial, output in trials:
            trial.result.save(output)
    if writer.failure and not any(writer.failure in trial.errors for trial, _ in trials):
        raise writer.failure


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
