"""What a run's steps said as it went, to be kept with it as `console.log`."""

from __future__ import annotations

import math
import time

from plait.pipelines.context import Event, Note, Progress
from plait.pipelines.store.runs import StepResult

FILE = "console.log"
_SECONDS_BETWEEN_PROGRESS = 30
_SECONDS_BETWEEN_UPLOADS = 60


class ConsoleLog:
    """Lines with their times. Progress is thinned, so that a week's log stays small."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._progressed: dict[str, float] = {}
        self._started = self._uploaded = time.monotonic()

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def add_state(self, name: str, step: StepResult) -> None:
        remark = step.error or (step.reason if step.state == "running" else None)
        self._add(name, f"{step.state}: {remark}" if remark else step.in_words)

    def add_event(self, name: str, event: Event) -> None:
        if isinstance(event, Note):
            self._add(name, event.text)
        elif isinstance(event, Progress) and event.total:
            silence = time.monotonic() - self._progressed.get(name, -math.inf)
            if silence > _SECONDS_BETWEEN_PROGRESS or event.done == event.total:
                self._progressed[name] = time.monotonic()
                self._add(name, f"{event.done}/{event.total}  {event.detail}")

    def take_turn(self) -> bool:
        """Whether it is to be uploaded now. That becomes rarer as the run, and the log, grow."""
        now = time.monotonic()
        wait = max(_SECONDS_BETWEEN_UPLOADS, math.sqrt(now - self._started))
        if now - self._uploaded < wait:
            return False
        self._uploaded = now
        return True

    def _add(self, name: str, text: str) -> None:
        self._lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} [{name}] {text.rstrip()}\n")
