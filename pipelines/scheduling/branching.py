"""Rewrites trainings that begin alike into chained steps, so that what they share runs once.

It stands between the scheduler and an executor, where the inputs' digests and real sizes are known
and cached trainings have dropped out. Each training keeps the key that it has alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from plait.errors import PlaitError, located
from plait.pipelines.artifacts import Artifact, digest_json
from plait.pipelines.context import CheckpointsAt, Event, Facts, Note, Progress
from plait.pipelines.course import Course
from plait.pipelines.planning.cache import CacheKey
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.scheduling.scheduler import Deliver, Executor
from plait.pipelines.store import Record
from plait.pipelines.store.checkpoint_names import KEPT

_MOST_FETCHED = 2**30
"""Of data that the driver downloads in order to learn a length that is given in epochs."""

T = TypeVar("T")


@dataclass(frozen=True)
class Branch(Generic[T]):
    """A training, and how far it has come."""

    training: T
    family: str
    course: Course
    reached: int


@dataclass(frozen=True)
class Stretch(Generic[T]):
    """The next updates of some trainings, for as long as all of them are the same."""

    branches: Sequence[Branch[T]]

    @property
    def start(self) -> int:
        return self.branches[0].reached

    @property
    def is_shared(self) -> bool:
        return len(self.branches) > 1

    @property
    def longest(self) -> Branch[T]:
        return max(self.branches, key=lambda branch: branch.course.length)

    @property
    def course(self) -> Course:
        """It keeps the milestones of them all."""
        longest, courses = self.longest.course, [branch.course for branch in self.branches]
        end = min(course.shared_with(longest.changes) for course in courses)
        milestones = frozenset[int]().union(*(course.milestones for course in courses))
        return replace(longest, milestones=milestones).until(end)

    def after(self) -> list[Branch[T]]:
        end = self.course.length
        return [replace(branch, reached=end) for branch in self.branches]


def next_stretches(branches: Sequence[Branch[T]]) -> list[Stretch[T]]:
    """Those whose next update is the same go together."""
    groups: defaultdict[object, list[Branch[T]]] = defaultdict(list)
    for number, branch in enumerate(branches):
        ahead = digest_json([branch.family, branch.course.until(branch.reached + 1).identity()])
        groups[ahead if branch.reached < branch.course.length else number].append(branch)
    return [Stretch(group) for group in groups.values()]


@dataclass(frozen=True)
class _Submission:
    """What the scheduler asked for."""

    task: Task
    concurrent_steps: int

    @property
    def key(self) -> str:
        return self.task.key.digest


class Branching:
    """An executor that has another run each shared stretch, and then each training's own rest."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.computed = 0
        """The updates that trainings have made so far."""
        self._held: dict[str, Branch[_Submission]] = {}
        """Until the next poll, by which all that were ready together have been submitted."""
        self._sharers: dict[str, list[Branch[_Submission]]] = {}
        """By the key of a running stretch, and as they will be after it."""
        self._running: dict[str, Task] = {}
        self._latest: dict[str, int] = {}
        self._courses: dict[str, Course | None] = {}
        self._interrupted = False

    def start(self) -> None:
        self._executor.start()

    def submit(self, task: Task, concurrent_steps: int) -> None:
        task = replace(task, course=None if task.inherits else self._course_of(task))
        if beginnings := task.beginnings:
            beginnings.offer()
            asked, course = _Submission(task, concurrent_steps), beginnings.course
            self._held[asked.key] = Branch(asked, beginnings.family, course, beginnings.reached())
        else:
            self._run(task, concurrent_steps)

    def cancel(self, key: str) -> None:
        self._held.pop(key, None)
        unwanted = [key]
        for shared, sharers in self._sharers.items():
            sharers[:] = [branch for branch in sharers if branch.training.key != key]
            unwanted += [] if sharers else [shared]
        for each in unwanted:
            self._sharers.pop(each, None)
            if self._running.pop(each, None):
                self._executor.cancel(each)

    def interrupt(self) -> None:
        self._interrupted = True
        self._executor.interrupt()

    def poll(self, deliver: Deliver) -> None:
        if not self._interrupted:
            held, self._held = list(self._held.values()), {}
            for stretch in next_stretches(held):
                try:
                    self._begin(stretch)
                except PlaitError as error:
                    for branch in stretch.branches:
                        deliver(branch.training.key, error)
        if self._running:
            self._executor.poll(partial(self._receive, deliver))

    def _course_of(self, task: Task) -> Course | None:
        """Trials that differ only in their seed have one."""
        planned = task.planned
        if not planned.step.trains:
            return None
        types = {name: record.type for name, record in task.inputs.items()}
        data = {name: record.digest for name, record in task.inputs.items() if name != "model"}
        asked = repr((planned.step, planned.setting.backend, types, data))
        if asked not in self._courses:
            self._courses[asked] = course_of(task)
        return self._courses[asked]

    def _begin(self, stretch: Stretch[_Submission]) -> None:
        # The fewest threads that any of them has, since what goes on from it keeps to as many.
        concurrent_steps = max(branch.training.concurrent_steps for branch in stretch.branches)
        if not stretch.is_shared:
            self._run(stretch.longest.training.task, concurrent_steps)
            return
        task = _shared_task(stretch)
        if task.key.digest not in self._running:
            _announce(task, stretch)
            self._run(task, concurrent_steps)
        self._sharers.setdefault(task.key.digest, []).extend(stretch.after())

    def _run(self, task: Task, concurrent_steps: int) -> None:
        self._executor.submit(task, concurrent_steps)
        self._running[task.key.digest] = task

    def _receive(self, deliver: Deliver, key: str, news: Event | Record | PlaitError) -> None:
        if not (task := self._running.get(key)):
            return  # The last words of a cancelled task.
        if isinstance(news, Progress) and task.planned.step.trains:
            self._count(key, news)
        if isinstance(news, Record | PlaitError):
            del self._running[key]
        if key not in self._sharers:
            deliver(key, news)
            if news == Progress(0, 0) and task.after:
                deliver(key, CheckpointsAt(task.store.address(key, "checkpoints")))
        elif isinstance(news, Record):
            self._branch_off(deliver, task, news)
        elif isinstance(news, PlaitError):
            for branch in self._sharers.pop(key):
                deliver(branch.training.key, news)
        else:
            sharers = list(self._sharers[key])
            for branch in sharers:
                for event in _as_its_own(news, task, branch.course, len(sharers)):
                    deliver(branch.training.key, event)

    def _count(self, key: str, progress: Progress) -> None:
        """Each attempt reports its first update and its last."""
        before = self._latest.pop(key, progress.done - 1)
        if progress.total:
            self.computed += progress.done - before
            self._latest[key] = progress.done

    def _branch_off(self, deliver: Deliver, shared: Task, record: Record) -> None:
        sharers = {branch.training.key: branch for branch in self._sharers.pop(shared.key.digest)}
        for key, branch in sharers.items():
            task = branch.training.task
            task = replace(task, after=(*task.after, shared.key.digest))
            self._held[key] = replace(branch, training=replace(branch.training, task=task))
        for key in sharers:  # Only now, since the news may have one of them cancelled.
            deliver(key, Progress(0, 0))  # Until it runs again, it has nothing to save.
            deliver(key, CheckpointsAt(f"{shared.store.address(record.key)}/{KEPT}"))


def course_of(task: Task) -> Course | None:
    planned, types = task.planned, {name: record.type for name, record in task.inputs.items()}
    with located(planned.place):
        return planned.step.course(planned.setting, types, partial(_at_hand, task))


def _at_hand(task: Task, name: str) -> Artifact[Any] | None:
    record, store = task.inputs[name], task.store
    is_small = sum(size for size, _ in record.files.values()) <= _MOST_FETCHED
    return store.verified(record) if store.volume.is_folder or is_small else None


def _shared_task(stretch: Stretch[_Submission]) -> Task:
    """Its key is the same whichever trainings share it, and wherever it starts from."""
    task, course = stretch.longest.training.task, stretch.course
    planned = replace(task.planned, step=task.planned.step.cut_short(course))
    key = CacheKey(task.key.parts | {"config": course.identity()})
    return replace(task, planned=planned, key=key, course=course)


def _announce(shared: Task, stretch: Stretch[_Submission]) -> None:
    """To the store. If an upgrade cuts it short, the longest of its trainings goes on from it."""
    volume = shared.store.volume
    if beginnings := shared.beginnings:
        beginnings.offer()
    if origin := volume.read_if_whole(f"origins/{stretch.longest.training.key}.json"):
        volume.write(f"origins/{shared.key.digest}.json", origin)


def _as_its_own(event: Event, shared: Task, course: Course, sharers: int) -> Iterator[Event]:
    """A shared stretch's event, for one of its trainings."""
    assert shared.course
    match event:
        case Progress(total=0):
            yield event
            yield CheckpointsAt(shared.store.address(shared.key.digest, "checkpoints"))
            yield Note(f"{sharers} trainings are one until update {shared.course.length:,}")
        case Progress():
            yield replace(event, total=course.length)
        case Facts():
            pass  # The training's own follow, with the checkpoints that it has kept.
        case _:
            yield event
