"""Runs trials to their end on Ray, with each logged to MLflow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from plait.backends.selection import require
from plait.credentials import redact
from plait.errors import located
from plait.pipelines.context import CheckpointsAt, Event
from plait.pipelines.metrics.names import declaration
from plait.pipelines.planning.code.own_imports import remember_imports
from plait.pipelines.planning.costing.memory_check import check_memory
from plait.pipelines.planning.plan import Plan
from plait.pipelines.reports.product import check_registration
from plait.pipelines.scheduling.branching import Branching
from plait.pipelines.scheduling.in_process import InProcessExecutor
from plait.pipelines.scheduling.scheduler import Executor, Scheduler
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Observer, Trial
from plait.pipelines.store import Store, store_at
from plait.pipelines.store.home import private_folder, writable_home
from plait.pipelines.store.launches import attending
from plait.pipelines.store.volume import StoreError
from plait.services import cluster
from plait.services.environment import environment
from plait.services.executor import RayExecutor
from plait.services.gpu_sharing import GpuSharing, find_gpus
from plait.services.jobs.status import JobStatus
from plait.services.jobs.workspace import is_temporary, refuse_vanishing
from plait.services.launcher import Launcher, ray_job
from plait.services.processes import compile_caches
from plait.services.signals import interruptible
from plait.services.tracking.client import mlflow_settings, tracking_id, tracking_uri
from plait.services.tracking.parent import ParentRun
from plait.services.tracking.tracker import Announce, Tracker
from plait.services.tracking.writer import Writer


def open_store(plan: Plan) -> Store:
    return store_at(plan.manifest.store)


@contextmanager
def run_untracked(trial: Trial) -> Iterator[Store]:
    """Run its steps here, with no run in MLflow. Nothing prunes their results during the block."""
    with _attending([trial.plan]) as store:
        scheduler = Scheduler(store, InProcessExecutor([trial.plan]))
        scheduler.add(trial)
        scheduler.run()
        if trial.errors:
            raise trial.errors[0]
        yield store


def _attending(plans: Sequence[Plan]) -> AbstractContextManager[Store]:
    store, tracking = open_store(plans[0]), plans[0].manifest.tracking
    if not store.root.is_relative_to(writable_home()):
        private_folder(store.root, "store")
    manifests = [plan.source.values for plan in plans]
    return attending(store, manifests, tracking_id(tracking_uri(tracking)), tracking.experiment)


class _RunIndex(Observer):
    """Keeps the run index current, so that even a killed run's checkpoints can be found."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def on_state(self, trial: Trial, name: str) -> None:
        if trial.result.steps[name].checkpoints:
            with suppress(StoreError):  # It is saved again at the end, where a failure is told.
                trial.result.save(self._store)

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        if isinstance(event, CheckpointsAt):
            self.on_state(trial, name)


class Launch(ExitStack):
    """Ray and MLflow for the length of a `with` block. Leaving it gives every run its status.

    A step's failure is left in its trial; only an interruption or a fault of the launch raises.
    """

    def __init__(
        self, plans: Sequence[Plan], sweep: Sweep | None = None, announce: Announce | None = None
    ) -> None:
        super().__init__()
        self._plans, self._sweep = plans, sweep
        self._announce: Announce = announce or (lambda run, url: None)
        self._launcher, self._running = Launcher.here(), False
        local = cluster.is_private(plans[0].manifest.cluster)
        if local:
            _require_backends(plans)
        for plan in {plan.source.but_for_seed: plan for plan in plans}.values():
            check_memory(plan, local=local)
            check_registration(plan)

    def __enter__(self) -> Launch:
        plans = self._plans
        store, uri = open_store(plans[0]), tracking_uri(plans[0].manifest.tracking)
        refuse_vanishing(plans, store, uri)
        # They unwind in reverse: statuses go out first, since a stopped job has only seconds left.
        with ExitStack() as opening:
            opening.enter_context(mlflow_settings())
            opening.enter_context(interruptible(self._wind_down))
            self._store = opening.enter_context(_attending(plans))
            executor: Executor
            if plans[0].manifest.cluster.ray:
                executor = on_ray = opening.enter_context(RayExecutor(plans, self._store))
                # A speed that is to rank trials must not depend on their neighbours.
                if declaration(plans[0].manifest.objective.metric).scores_data:
                    most = plans[0].manifest.cluster.max_concurrent
                    executor = GpuSharing(on_ray, lambda: find_gpus(on_ray.nodes), most)
            else:
                opening.enter_context(environment(compile_caches()))
                executor = InProcessExecutor(plans)
            if is_temporary("."):
                print(f"store     {store.location}\ntracking  {redact(uri)}", flush=True)
                executor.start()  # Before anything else reads the folder, which this may replace.
            self.push(opening.pop_all())
        self._writer = Writer(uri, self._store)
        self._branching = Branching(executor)
        self._scheduler = Scheduler(self._store, self._branching)
        self._parent = self._sweep and ParentRun(
            self._writer, self._sweep, self._launcher, self._announce
        )
        job = ray_job()
        self._job_status = JobStatus(job, self._scheduler.trials) if job else None
        self.push(self._conclude)
        return self

    def run(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            parent = self._parent.id if self._parent else None
            tracker = Tracker(self._writer, trial, self._launcher, self._announce, parent)
            trial.observers.insert(0, tracker)  # The others then find the run made at its launch.
            trial.observers.append(_RunIndex(self._store))
            trial.observers += [self._job_status] if self._job_status else []
            self._scheduler.add(trial)
        self._running = True
        try:
            self._scheduler.run()
        finally:
            self._running = False

    def stop(self, trial: Trial) -> None:
        self._scheduler.stop(trial)

    def _wind_down(self) -> bool:
        return self._running and self._scheduler.interrupt()

    def _conclude(self, kind: object, error: BaseException | None, trace: object) -> None:
        trials = self._scheduler.trials
        killed = isinstance(error, KeyboardInterrupt)
        for trial in trials:
            trial.end("killed" if killed else "failed")
        if self._sweep and self._parent:
            failed = error or any(trial.errors for trial in trials)
            self._sweep.status = "killed" if killed else "failed" if failed else "finished"
            self._sweep.computed = self._branching.computed
            self._parent.close()
        try:
            self._writer.close(killed=killed)
        finally:
            for trial in trials:
                # If the store is down, a failed step's own error says where its work is kept.
                with suppress(StoreError) if trial.errors else nullcontext():
                    trial.result.save(self._store, trial.output)
                if trial.result.run_id:
                    remember_imports(trial.result.run_id, trial.plan)
            if self._sweep:
                self._sweep.save()
            if self._job_status:
                self._job_status.post()  # Only now does every cached trial have its run.
        failure = self._writer.failure
        if failure and not error and not any(failure in trial.errors for trial in trials):
            raise failure


def _require_backends(plans: Sequence[Plan]) -> None:
    steps = (planned for plan in plans for planned in plan.steps.values())
    for choice in {planned.setting.backend for planned in steps if planned.step.uses_backend}:
        with located("backend"):
            require(choice)
