"""Runs one step to one artifact. This is all that a Ray task does, and it needs no Ray."""

from __future__ import annotations

import errno
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.backends.background import patiently
from plait.backends.process_group import ALONE, ProcessGroup
from plait.backends.selection import traits_of
from plait.credentials import scrub
from plait.errors import InputError, PlaitError, StepError, Stopped, located
from plait.ops.registry import user_ops
from plait.pipelines.artifacts import RECORD_FILE, Artifact, ArtifactType, digest_json
from plait.pipelines.context import Context, Event, Facts, Mapper, Metrics, Note, Progress
from plait.pipelines.course import Course
from plait.pipelines.files import new_folder
from plait.pipelines.planning.cache import CacheKey, find_cached, graph_digest, named_files
from plait.pipelines.planning.plan import PlannedStep
from plait.pipelines.scheduling.beginnings import Beginnings
from plait.pipelines.scheduling.system_metrics import with_system_metrics
from plait.pipelines.store import Record, Store, inventory
from plait.pipelines.store.formats import write_json
from plait.pipelines.store.mirror import CheckpointMirror
from plait.pipelines.store.pruning import Busy, give_way
from plait.pipelines.store.remote import RemoteStore
from plait.pipelines.store.shards import Offload, TaskContext
from plait.pipelines.store.volume import ROOM_HINT

_NOTES_KEPT = 100
_CODE_PARTS = ("op", "code", "version", "declarations")


@dataclass(frozen=True)
class Task:
    """A step that is ready to run: its key and the records of its inputs are known."""

    planned: PlannedStep
    key: CacheKey
    inputs: Mapping[str, Record]
    store: Store
    cache: bool = True
    run_id: str | None = None
    inherits: str | None = None
    """The key under which other versions of Plait or its libraries left this work unfinished."""
    declarations: Sequence[Any] = ()
    """The user's classes that the step looks up. One typed in a notebook arrives only this way."""
    course: Course | None = None
    """Of a training that may go on from a checkpoint of any other that begins alike."""
    after: tuple[str, ...] = ()
    """The keys of the shared stretches that this launch has run for it."""
    label: str = ""
    """Its trial and its step, for Ray's dashboard."""
    memory_share: float | None = None
    """Of its GPU's memory, if other steps have the rest."""

    @property
    def beginnings(self) -> Beginnings | None:
        among = None if self.cache else self.after
        return Beginnings(self.store, self.key, self.course, among) if self.course else None

    def cached(self) -> Record | None:
        self.store.pin(self.key.digest)
        return find_cached(self.planned.step, self.key, self.store) if self.cache else None


@dataclass
class _EventLog:
    """Passes events on, and keeps those that belong to the artifact."""

    forward: Callable[[Event], None]
    metrics: dict[str, float] = field(default_factory=dict)
    series: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)

    def __call__(self, event: Event) -> None:
        match event:
            case Metrics(values, None):
                self.metrics |= values
            case Metrics(values, int(update)):
                self.series.append((update, values))
            case Note(text) if len(self.notes) < _NOTES_KEPT:
                self.notes.append(text)
            case Facts(values):
                self.facts |= values
        self.forward(event)


def execute(
    task: Task,
    emit: Callable[[Event], None] = lambda event: None,
    join_group: Callable[[], ProcessGroup] = lambda: ALONE,
    mapper: Mapper = map,
    offload: Offload | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> Record:
    """`join_group` is called only if the step has to run. The other ranks call `run_other_rank`."""
    planned, key = task.planned, task.key.digest
    emit(Progress(0, 0))
    emit = with_system_metrics(emit, planned.setting.backend) if planned.step.uses_backend else emit
    waiting = Note("waiting for another launch that is running this very step")
    with (
        located(planned.place),
        _disk_errors(task.store),
        task.store.lease(key, lambda: emit(waiting)) as store,
    ):
        if record := task.cached():
            return record
        if not (made := store.uncommitted(key)):
            store.pull_checkpoints(key)
            _adopt_beginning(replace(task, store=store), emit)
            context = partial(
                TaskContext, store=task.store, map=mapper, offload=offload, stopping=stopping
            )
            made = _make(replace(task, store=store), _EventLog(emit), join_group(), context)
        record = store.commit(made)
        store.drop_checkpoints(key)
        if task.inherits:
            with suppress(Busy), task.store.lease(task.inherits, give_way):
                store.drop_checkpoints(task.inherits)
        return record


def run_other_rank(
    task: Task, team: ProcessGroup, stopping: Callable[[], bool] = lambda: False
) -> None:
    """Run the step beside rank 0. Of this rank's files, only a training's checkpoints are kept."""
    planned, setting = task.planned, task.planned.setting
    with located(planned.place), TemporaryDirectory(prefix="plait-") as scratch:
        inputs = patiently(team, lambda group: _fetched(task, group))
        (output := Path(scratch, "output")).mkdir()
        context = Context(
            setting.seed,
            setting.backend,
            output=output,
            checkpoints=Path(scratch, "checkpoints"),
            stopping=stopping,
            team=team,
        )
        if planned.step.resume_field:  # Each worker writes its own part of a checkpoint.
            context = replace(context, **_checkpoint_folders(task, context.emit))
        with suppress(Stopped):  # An error here would end rank 0 before it has saved.
            planned.step.run(context, **inputs)
            team.gather(b"")


def as_failure(error: BaseException) -> PlaitError:
    if isinstance(error, PlaitError):
        return error
    # A fault in a step's code, so its author needs the traceback.
    trace = "  ".join("".join(traceback.format_tb(error.__traceback__)[-6:]).splitlines(True))
    return StepError(f"{type(error).__name__}: {error}", hint=trace.rstrip())


def _make(
    task: Task, events: _EventLog, team: ProcessGroup, new_context: Callable[..., Context]
) -> Record:
    planned, store, key = task.planned, task.store, task.key.digest
    started = time.perf_counter()
    for declared in task.declarations:
        declared.register()
    if task.memory_share and (limit := traits_of(planned.setting.backend).limit_memory):
        limit(task.memory_share)
    inputs = patiently(team, lambda group: _fetched(task, group))
    types = {name: artifact.type for name, artifact in inputs.items()}
    expected = planned.step.check(planned.setting, **types)
    # An op can reach code that is no part of `planned.code`, and that this process read later.
    if user_ops() and graph_digest(planned, types, expected) != task.key.parts["graph"]:
        raise InputError("an op of yours has changed since the launch began", hint="run again")
    with new_folder(store.outbox(key)) as folder:
        context = new_context(
            planned.setting.seed,
            planned.setting.backend,
            output=folder,
            **_checkpoint_folders(task, events.forward),
            emit=events,
            team=team,
            key=key,
            code=digest_json([task.key.parts.get(part) for part in _CODE_PARTS]),
            cache=task.cache,
        )
        made = planned.step.run(context, **inputs) or expected
        team.gather(b"")  # The artifact is published only if every rank got to the end.
        if not isinstance(made, ArtifactType):
            raise StepError(f"run gave a {type(made).__name__}, not an artifact type or None")
        # Otherwise the store would serve the new file's result under the old file's key.
        if changes := CacheKey({"config": planned.step.identity(types)}).changes_from(
            {"config": task.key.parts["config"]}
        ):
            raise InputError(f"what the step reads changed while it ran ({changes})")
        # The step may have written such a file itself, so its result is good for this run.
        changed = CacheKey({"file": named_files(planned)}).changes_from(
            {"file": task.key.parts["file"]}
        )
        if changed:
            way_out = "if the step writes it, list its field in the step's `destinations`"
            events.forward(Note(f"will not be reused, as {changed} while it ran; {way_out}"))
        record = Record(
            key=key,
            parts=scrub(task.key.parts),
            type=made,
            files=inventory(folder),
            seconds=time.perf_counter() - started,
            run_id=task.run_id,
            metrics=events.metrics,
            series=events.series,
            notes=events.notes,
            facts=events.facts,
            reusable=not changed,
        )
        write_json(folder / RECORD_FILE, record.model_dump())
    return record


def _adopt_beginning(task: Task, emit: Callable[[Event], None]) -> None:
    """Other workers may be on other nodes, where they find it through the store."""
    beginnings, mirror = task.beginnings, _checkpoint_folders(task, emit)["mirror"]
    if beginnings and beginnings.adopt() and mirror and task.planned.step.team_size() > 1:
        mirror.push()


def _fetched(task: Task, group: ProcessGroup) -> dict[str, Artifact[Any]]:
    """The step's inputs on this node, along with any checkpoints that it may go on from."""
    if task.inherits:
        task.store.pin(task.inherits)
        task.store.pull_checkpoints(task.inherits)
    if not group.is_rank_zero and task.planned.step.resume_field:
        task.store.pull_checkpoints(task.key.digest)
    return {name: task.store.verified(record) for name, record in task.inputs.items()}


def _checkpoint_folders(task: Task, emit: Callable[[Event], None]) -> dict[str, Any]:
    """As fields of a `Context`."""
    store, key, mirror = task.store, task.key.digest, None
    if isinstance(store, RemoteStore):
        mirror = CheckpointMirror(store, key, lambda text: emit(Note(text)))
    inherited = store.checkpoints(task.inherits) if task.inherits else None
    return {"checkpoints": store.checkpoints(key), "inherited": inherited, "mirror": mirror}


@contextmanager
def _disk_errors(store: Store) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and Arrow put the system's complaint into errors of their own.
        if isinstance(error, OSError) and error.errno:
            cause = f"{os.strerror(error.errno)}: {error.filename or store.root}"
        elif os.strerror(errno.ENOSPC) in str(error):
            cause = f"{os.strerror(errno.ENOSPC)}: {store.root}"
        else:
            raise
        full = cause.startswith(os.strerror(errno.ENOSPC))
        raise StepError(cause, hint=ROOM_HINT if full else "") from error
