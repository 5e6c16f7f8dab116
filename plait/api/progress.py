"""Shows a run as it goes: a live table on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from plait.credentials import redact
from plait.pipelines.context import Event, Note, Progress
from plait.pipelines.scheduling.trial import Observer, Trial
from plait.pipelines.store.runs import StepResult
from plait.terminal import printable, say

if TYPE_CHECKING:
    from rich.table import Table

_SECONDS_BETWEEN_LINES = 5
_COLOURS = {"running": "cyan", "ran": "green", "cached": "blue", "failed": "red"}


@dataclass
class _Pace:
    """A step's progress since its first report, from which the time left follows."""

    first: Progress
    latest: Progress
    since: float = field(default_factory=time.monotonic)

    def words(self) -> str:
        done, total = self.latest.done, self.latest.total
        parts = [f"{done}/{total}", self.latest.detail]
        if self.first.done < done < total:
            left = (time.monotonic() - self.since) / (done - self.first.done) * (total - done)
            parts.append(f"{duration(left)} left")
        return "  ".join(filter(None, parts))


class PlainLines(Observer):
    """Prints each change of state and each note as a line, and progress now and then."""

    def __init__(self, label: str = "") -> None:
        self._label = label
        self._paces: dict[str, _Pace] = {}
        self._printed: dict[str, float] = {}

    def on_state(self, trial: Trial, name: str) -> None:
        step = trial.result.steps[name]
        self._say(name, f"{step.in_words} {_remark(step)}")

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        if isinstance(event, Note):
            self._say(name, event.text)
        elif isinstance(event, Progress) and event.total:
            pace = self._paces.get(name)
            if not pace or event.total != pace.latest.total or event.done < pace.latest.done:
                pace = self._paces[name] = _Pace(event, event)
            pace.latest = event
            self._progressed(name, pace)

    def _progressed(self, name: str, pace: _Pace) -> None:
        now = time.monotonic()
        if name not in self._printed or now - self._printed[name] > _SECONDS_BETWEEN_LINES:
            self._printed[name] = now
            if pace.latest.done < pace.latest.total:
                self._say(name, pace.words())

    def _say(self, name: str, text: str) -> None:
        say(f"[{self._label}{name}] {printable(text).rstrip()}", sys.stdout)


class SweepLines(PlainLines):
    """One trial's share of a sweep's output. Steps that another trial runs for it are left out."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(f"{redact(' '.join(trial.varied))}: " if trial.varied else "")
        self._announced = False

    def on_state(self, trial: Trial, name: str) -> None:
        if trial.result.steps[name].reason and trial.result.steps[name].state != "skipped":
            super().on_state(trial, name)

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        if trial.result.steps[name].reason:
            super().on_event(trial, name, event)

    def on_end(self, trial: Trial) -> None:
        cached = all(step.state == "cached" for step in trial.result.steps.values())
        self._say("trial", "cached" if cached else trial.result.status)

    def on_launch(self, trial: Trial) -> None:
        if trial.result.url and not self._announced:
            self._announced = True
            self._say("trial", trial.result.url)


class LiveTable(PlainLines):
    """Only notes are printed as lines; they scroll above the table."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    def on_state(self, trial: Trial, name: str) -> None:
        pass

    def _progressed(self, name: str, pace: _Pace) -> None:
        pass

    def __rich__(self) -> Table:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for name, step in self._trial.result.steps.items():
            detail = Table.grid(padding=(0, 1))
            if step.state == "running" and (pace := self._paces.get(name)):
                bar = ProgressBar(pace.latest.total, pace.latest.done, width=8)
                detail.add_row(bar, Text(pace.words(), no_wrap=True))
            else:
                detail.add_row(Text(_remark(step), "dim"))
            table.add_row(Text(name), Text(step.in_words, _COLOURS.get(step.state, "dim")), detail)
        return table


@contextmanager
def open_display(trial: Trial) -> Iterator[None]:
    # A table that redraws itself would write over a debugger's prompt.
    if not (sys.stdout.isatty() and trial.plan.manifest.cluster.ray):
        trial.observers.append(PlainLines())
        yield
        return
    from rich.live import Live

    trial.observers.append(table := LiveTable(trial))
    with Live(table, refresh_per_second=4):
        yield


def announce(run_id: str, url: str | None) -> None:
    say(f"view it  {url or f'plait ui {run_id}'}", sys.stdout)


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    if minutes:
        return f"{minutes}m{whole:02}s"
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def _remark(step: StepResult) -> str:
    if step.state == "ran":
        return f"in {duration(step.seconds)}"
    return f"({step.reason})" if step.state == "running" and step.reason else ""
