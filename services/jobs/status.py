"""Keeps a job's entry in Ray's list current, so that anyone can see how far it has come."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence

from plait.pipelines.context import Event, Progress, Waiting
from plait.pipelines.scheduling.trial import Observer, Trial
from plait.services import cluster

_SECONDS_BETWEEN_POSTS = 2


class JobStatus(Observer):
    """Watches all the trials of a job."""

    def __init__(self, job: str, trials: Sequence[Trial]) -> None:
        self._job, self._trials = job, trials
        self._waiting: set[tuple[Trial, str]] = set()
        self._progress, self._posted = "", 0.0

    def on_state(self, trial: Trial, name: str) -> None:
        self._waiting.discard((trial, name))
        if trial.result.steps[name].state == "running":
            self._progress = ""
            self.post()

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        if isinstance(event, Waiting):
            self._waiting.add((trial, name))
            self.post()
        elif isinstance(event, Progress) and (trial, name) in self._waiting:
            self._waiting.remove((trial, name))
            self.post()
        elif isinstance(event, Progress) and event.total:
            is_first, self._progress = not self._progress, f"{event.done}/{event.total}"
            if is_first or time.monotonic() - self._posted > _SECONDS_BETWEEN_POSTS:
                self.post()

    def on_end(self, trial: Trial) -> None:
        self.post()

    def post(self) -> None:
        if not cluster.is_connected():
            return
        from plait.services.ray_internals import add_to_job

        trials, self._posted = self._trials, time.monotonic()
        running = {
            name
            for trial in trials
            for name, step in trial.result.steps.items()
            if step.state == "running" and (trial, name) not in self._waiting
        }
        waiting = {f"{name} (waiting)" for _, name in self._waiting}
        ended = sum(not trial.running for trial in trials)
        fields = {
            "step": ", ".join(sorted(running or waiting)),
            "progress": f"{ended}/{len(trials)} trials" if trials[1:] else self._progress,
            "run_ids": json.dumps([t.result.run_id for t in trials if t.result.run_id]),
        }
        add_to_job(self._job, fields)
