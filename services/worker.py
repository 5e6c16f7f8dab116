"""The functions that Ray calls to run a step on one worker."""

from __future__ import annotations

from functools import partial

from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend
from plait.errors import PlaitError
from plait.pipelines.scheduling.execution import as_failure, execute
from plait.pipelines.step import all_steps
from plait.pipelines.store import Record
from plait.services.events import reporting, watching
from plait.services.runtime import RuntimeEnvironment, TaskSpec
from plait.services.shards import map_shards, offload


def warm_up(runtime: RuntimeEnvironment, backend: BackendChoice) -> None:
    """Import what a backend step will need, while the steps before it run in other processes."""
    runtime.enter(threads=1)
    all_steps()
    open_backend(backend)


def run_task(spec: TaskSpec) -> Record | PlaitError:
    try:
        task = spec.load()
        with reporting(spec.events, spec.key) as emit, watching(spec.events, spec.key) as stopping:
            mapper, elsewhere = partial(map_shards, spec, task, emit), partial(offload, spec, emit)
            return execute(task, emit, mapper=mapper, offload=elsewhere, stopping=stopping)
    except (Exception, SystemExit) as error:
        return as_failure(error)


def run_task_on_device(spec: TaskSpec) -> Record | PlaitError:
    """Its process ends with it. CUDA keeps to the first GPU that it saw, and keeps its memory."""
    return run_task(spec)
