"""Traces a few updates with the framework's own profiler, and keeps the trace with the run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from plait.backends.interface import Backend
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.pipelines.context import Context
from plait.pipelines.training.meter import Meter
from plait.pipelines.training.settings import Training


def check_profiling(settings: Training, traits: Traits) -> None:
    if settings.profile and not traits.profiles:
        raise InputError(
            f"the {traits.name} backend has no profiler that writes a trace",
            place="train.profile",
            hint="set it to null; on a Mac, Instruments' Metal System Trace shows the GPU's work",
        )


class Profiler:
    """Counts from `first`, the update that this process begins with, since that one compiles."""

    def __init__(
        self, settings: Training, context: Context, backend: Backend, meter: Meter, first: int
    ) -> None:
        self._context, self._backend, self._meter = context, backend, meter
        self._count, end = settings.profile or 0, settings.updates + 1
        start = max(first, min(first + settings.profile_after, end - self._count))
        self._wanted = range(start, min(start + self._count, end))
        self._last: int | None = None
        self._scratch, self._tracing = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """`train.patience` may have ended the training before the trace."""
        with self._scratch, self._tracing:
            if error or not self._count:
                return
            if self._last is None:
                self._context.note("train.profile: the training ended before any update was traced")
            elif self._last != self._wanted[-1]:
                self._save()

    @contextmanager
    def around(self, update: int, wait: Callable[[], None]) -> Iterator[None]:
        """`wait` returns once the device has done all the updates that it has been given."""
        if update not in self._wanted:
            yield
            return
        if update == self._wanted[0]:
            wait()
            folder = self._scratch.enter_context(TemporaryDirectory(prefix="plait-"))
            self._file = Path(folder, "trace.json.gz")
            with self._meter.paused():
                self._span = self._tracing.enter_context(self._backend.profile(self._file))
        with self._span(f"update {update}"):
            yield
        self._last = update
        if update == self._wanted[-1]:
            wait()
            with self._meter.paused():
                self._save()

    def _save(self) -> None:
        """Collective, since only rank 0's files are kept."""
        self._tracing.close()
        team = self._context.team
        traces = team.gather(self._file.read_bytes())
        for rank, trace in enumerate(traces if team.is_rank_zero else ()):
            name = f"trace-rank{rank}.json.gz" if team.size > 1 else self._file.name
            self._context.attachment(name).write_bytes(trace)
        self._context.note(f"traced updates {self._wanted[0]:,} to {self._last:,}")
