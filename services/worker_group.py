"""Runs a step on several workers under Ray Train, from a task that holds no CPU.

Train places the workers, gives them their GPUs and watches them. Checkpoints and retries are
Plait's own, so that they are the same as for one worker.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ray

from plait.backends.process_group import ProcessGroup, Rendezvous, lost_a_peer
from plait.backends.selection import join_process_group
from plait.errors import PlaitError, StepError
from plait.pipelines.scheduling.execution import as_failure, execute, run_other_rank
from plait.pipelines.store import Record
from plait.services import ray_internals
from plait.services.attempts import NoRoom, Outcome, WorkerDied
from plait.services.environment import environment
from plait.services.events import reporting, watching
from plait.services.runtime import TaskSpec
from plait.services.signals import listen_in_worker

_LABEL = "plait-launch"
_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # Then the executor looks at the cluster again, which may have lost a node meanwhile.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class WorkerGroup:
    """The workers that one attempt at a step asks Ray Train for."""

    id: str
    size: int
    request: Mapping[str, float]
    """For each worker."""
    nccl: bool
    variables: Mapping[str, str]
    """Set before each worker's process starts."""
    selector: Mapping[str, str]


def run(spec: TaskSpec, group: WorkerGroup) -> Outcome:
    with environment(_TRAIN_SETTINGS), TemporaryDirectory(prefix="plait-") as scratch:
        from ray.train import TrainingFailedError

        try:
            return _trainer(spec, group, scratch).fit().return_value
        except TrainingFailedError as error:
            return _outcome(error)
        except ray.exceptions.RayActorError as error:
            return WorkerDied(f"Ray Train's controller died: {error}")


def release(group_ids: Collection[str]) -> None:
    """Remove their placement groups, which Ray keeps to the job's end if Train is killed."""
    for placement, selector in ray_internals.placement_groups(_LABEL):
        if selector.removeprefix("!") in group_ids:
            ray.util.remove_placement_group(placement)


def _trainer(spec: TaskSpec, group: WorkerGroup, scratch: str) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    return ray_internals.data_parallel_trainer(
        partial(_work, spec),
        backend_config=_backend_config(nccl=group.nccl),
        scaling_config=ScalingConfig(
            num_workers=group.size,
            use_gpu=bool(group.request.get("GPU")),
            resources_per_worker={name: n for name, n in group.request.items() if n},
            # Every node passes the second, which only marks the group.
            label_selector={**group.selector, _LABEL: f"!{group.id}"},
        ),
        run_config=RunConfig(
            name=group.id,
            storage_path=scratch,
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
            # Also keeps Ray from reusing a process in which a framework has already started.
            worker_runtime_env={
                "env_vars": {**group.variables, "OMP_NUM_THREADS": str(spec.threads)}
            },
        ),
    )


def _backend_config(*, nccl: bool) -> Any:
    """Train runs the step on a side thread, and only a worker's main one can listen for signals."""
    from ray.train import BackendConfig

    config: Any = BackendConfig()
    if nccl:
        from ray.train.torch import TorchConfig

        config = TorchConfig(backend="nccl")

    class Listening(config.backend_cls):
        def on_start(self, workers: Any, backend_config: Any) -> None:
            workers.execute(listen_in_worker)
            super().on_start(workers, backend_config)

    class ListeningConfig(type(config)):  # type: ignore[misc]
        backend_cls = Listening

    return ListeningConfig(**vars(config))


class _Failure(Exception):
    """Carries a worker's error, or word of a lost peer, through Train."""


def _work(spec: TaskSpec) -> Record | None:
    try:
        return _run_rank(spec)
    except (Exception, SystemExit) as error:
        gone = not isinstance(error, PlaitError) and lost_a_peer(error)
        raise _Failure(WorkerDied(str(error)) if gone else as_failure(error)) from None


def _run_rank(spec: TaskSpec) -> Record | None:
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    task, rank, joined = spec.load(), get_context().get_world_rank(), False

    def join() -> ProcessGroup:
        size, host = get_context().get_world_size(), ray.util.get_node_ip_address()
        rendezvous = Rendezvous(rank, size, host, broadcast_from_rank_zero)
        return join_process_group(task.planned.setting.backend, rendezvous)

    def join_group() -> ProcessGroup:
        nonlocal joined
        joined = broadcast_from_rank_zero(True)
        return join()

    # Rank 0 may wait hours for the step's lease, and a framework's collective would time out.
    if rank:
        needed = broadcast_from_rank_zero(False)
        if needed:
            with watching(spec.events, spec.key) as stopping:
                run_other_rank(task, join(), stopping)
        return None
    with reporting(spec.events, spec.key) as emit, watching(spec.events, spec.key) as stopping:
        record = execute(task, emit, join_group, stopping=stopping)
    if not joined:
        broadcast_from_rank_zero(False)
    return record


def _outcome(error: Any) -> Outcome:
    timed_out, died = ray_internals.startup_errors()
    cause = getattr(error, "controller_failure", None)
    if isinstance(cause, timed_out):
        return NoRoom()
    if cause and not isinstance(cause, died):
        return StepError(f"Ray Train could not run the workers: {cause}")
    faults = [fault for _, fault in sorted(getattr(error, "worker_failures", {}).items())]
    reported = [fault.args[0] for fault in faults if isinstance(fault, _Failure)]
    failure = next((news for news in reported if isinstance(news, PlaitError)), None)
    # After a death, what the others report is likely to be its consequence.
    if failure and len(reported) == len(faults):
        return failure
    if failure:
        return WorkerDied(f"a worker died, and another failed with {failure}")
    causes = dict.fromkeys(death.cause for death in reported)
    return WorkerDied("\n".join(causes) or str(cause or error))
