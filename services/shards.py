"""Spreads a step's shards over the cluster's CPUs, as Ray tasks."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from plait.pipelines.context import Event, Note
from plait.pipelines.scheduling.execution import Task
from plait.services.environment import environment
from plait.services.runtime import TaskSpec

FEWEST_SHARDS = 16
"""Of `context.map`. Fewer are done before other processes have started."""
_PATIENCE_SECONDS = 15.0
_GLANCE_SECONDS = 0.1
# Shards and their results wait in Ray's object store until their turn comes.
_MOST_AHEAD = 64

_loaded: dict[str, Callable[[Any], Any]] = {}
"""The function that this process last ran a shard of."""


@dataclass(frozen=True)
class _Done:
    """A shard's result, which may itself be None."""

    result: Any


def offload(
    spec: TaskSpec,
    emit: Callable[[Event], None],
    function: Callable[[Any], Any],
    shards: Iterable[Any],
) -> Generator[_Done | None, None, None]:
    """Each shard's result in order, or None for one that the step has to do itself.

    A shard that has started is waited for however long it takes. One that finds no CPU is not,
    since the steps that hold them all may be waiting for this one.
    """
    cpus = int(ray.cluster_resources().get("CPU", 0))
    if cpus < 2:
        yield from (None for _ in shards)
        return
    # Untyped, since Ray hands a task the values of the references that it is given.
    remote: Any = ray.remote(num_cpus=1, max_retries=0)(_run_shard).options(name="shard")
    common = uuid.uuid4().hex, ray.put((replace(spec, threads=1), cloudpickle.dumps(function)))
    sent = (remote.remote(*common, cloudpickle.dumps(shard)) for shard in shards)
    ahead = deque(islice(sent, min(2 * cpus, _MOST_AHEAD)))
    patience = _PATIENCE_SECONDS
    try:
        while ahead:
            task, done = ahead[0], None
            # While a step waits, Ray lends its CPU to others.
            if ray.wait([task], timeout=patience)[0]:
                patience = _PATIENCE_SECONDS
                try:
                    _, done = (ray.get(reference) for reference in task)
                except ray.exceptions.RayError:
                    emit(Note("a shard failed or its process died, so the step does it itself"))
            else:
                if patience == _PATIENCE_SECONDS:
                    emit(Note("no CPU is free, so the step does shards itself until one is"))
                patience = _GLANCE_SECONDS
                ray.cancel(task)
            ahead.popleft()
            ahead.extend(islice(sent, 1))
            yield done
    finally:
        for task in ahead:
            ray.cancel(task)


def map_shards(
    spec: TaskSpec,
    task: Task,
    emit: Callable[[Event], None],
    function: Callable[[Any], Any],
    shards: Sequence[Any],
) -> Iterator[Any]:
    """`map(function, shards)`, for a function that may read the step's inputs."""
    if len(shards) < FEWEST_SHARDS:
        yield from map(function, shards)
        return
    folders = [task.store.artifact(record).path for record in task.inputs.values()]
    with closing(offload(spec, emit, partial(_with_inputs, task, folders, function), shards)) as it:
        for shard, done in zip(shards, it, strict=True):
            yield done.result if done else function(shard)


def _with_inputs(
    task: Task, folders: list[Path], function: Callable[[Any], Any], shard: Any
) -> Any:
    if [task.store.verified(record).path for record in task.inputs.values()] != folders:
        raise FileNotFoundError("this node keeps the step's inputs under other paths")
    return function(shard)


def _run_shard(id: str, common: tuple[TaskSpec, bytes], shard: bytes) -> Iterator[_Done | None]:
    yield None  # It has started.
    if id not in _loaded:
        for declared in common[0].load().declarations:
            declared.register()
        _loaded.clear()
        _loaded[id] = cloudpickle.loads(common[1])
    with environment({"TOKENIZERS_PARALLELISM": "false"}):  # It has one CPU.
        result = _loaded[id](cloudpickle.loads(shard))
    yield _Done(result)
