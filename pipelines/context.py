"""What a running step may ask of the launch that runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from plait.backends.choice import BackendChoice
from plait.backends.process_group import ALONE, ProcessGroup
from plait.credentials import redact
from plait.pipelines.artifacts import ATTACHMENTS


@dataclass(frozen=True)
class Metrics:
    """Points of metric series at update `step`, or the step's results if that is None."""

    values: dict[str, float]
    step: int | None = None


@dataclass(frozen=True)
class Progress:
    """How far a step has come."""

    done: int
    total: int
    detail: str = ""


@dataclass(frozen=True)
class Note:
    """Something that the user should read, such as how many rows were truncated."""

    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", redact(self.text))


class Waiting(Note):
    """Why a step has yet to start."""


@dataclass(frozen=True)
class SystemMetrics:
    """How busy the step's machine is just now. They are no part of its artifact."""

    values: dict[str, float]


@dataclass(frozen=True)
class Facts:
    """How the step really ran, such as on which device. They become tags of the run."""

    values: dict[str, str]


@dataclass(frozen=True)
class CheckpointsAt:
    """Where a training's checkpoints are, since those of a shared beginning are not its own."""

    address: str


Event = CheckpointsAt | Metrics | Progress | Note | Facts | SystemMetrics
Mapper: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


class Mirror(Protocol):
    """Carries `Context.checkpoints` between nodes that share no disk."""

    def push(self, group: ProcessGroup = ..., is_own: Callable[[str], bool] = ...) -> bool:
        """Collective. Each worker uploads the files that are its own. False if that failed."""

    def pull(self) -> None:
        """Download what other nodes have uploaded."""


@dataclass(frozen=True)
class Setting:
    """What a step knows, when it is checked, beyond its config and inputs."""

    seed: int = 0
    backend: BackendChoice = field(default_factory=BackendChoice)


@dataclass(frozen=True, kw_only=True)
class Context(Setting):
    """What a step runs with. `Context(output=folder)` is enough to call a step by hand."""

    output: Path
    """An empty folder. What the step leaves in it becomes the artifact."""
    checkpoints: Path | None = None
    """A folder that outlives a failed attempt, and that the next attempt at this key gets."""
    inherited: Path | None = None
    """The `checkpoints` that this same work left under another version of Plait or a library."""
    mirror: Mirror | None = None
    """Only a store at a URL has one."""
    stopping: Callable[[], bool] = lambda: False
    """Whether a signal has asked for an end. Training then saves, and raises `Stopped`."""
    emit: Callable[[Event], None] = lambda event: None
    team: ProcessGroup = ALONE
    """The workers that run this step together. Only rank 0's events and output are kept."""
    map: Mapper = map
    """`map(function, shards)`, in order. With many shards, calls run on the cluster's idle CPUs, so
    the function must be pure and picklable, and may read only the step's inputs."""

    def checkpointed(self) -> None:
        """Call it after writing to `checkpoints`, so that an attempt on another node gets that."""
        if self.mirror:
            self.mirror.push()

    def report(self, values: Mapping[str, float], step: int | None = None) -> None:
        """Log points of series at update `step`, or without it the step's results."""
        self.emit(Metrics({name: float(value) for name, value in values.items()}, step))

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.emit(Progress(done, total, redact(detail)))

    def note(self, text: str) -> None:
        self.emit(Note(text))

    def record(self, **facts: object) -> None:
        self.emit(Facts({name: redact(str(value)) for name, value in facts.items()}))

    def attachment(self, name: str) -> Path:
        """Where to write a small file that is to be shown with the run in MLflow."""
        path = self.output / ATTACHMENTS / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
