"""An MLflow client that outlasts an outage, and lets no credential through.

Each write is queued as plain values. Writes of one kind go out in order, and wait while the
tracking store does not take them.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from mlflow import MlflowClient

from plait.credentials import redact, scrub
from plait.errors import PlaitError
from plait.pipelines.store import Store
from plait.services.tracking.client import dashboard_url, experiment_id, fitted, run_page, valid_key
from plait.services.tracking.outages import backoff, first_cause, is_outage
from plait.services.tracking.writes import Write, encoded, kind_of, send

LAUNCH_TAG = "plait.launch"

Point = tuple[str, float, int, int]
"""A metric's name, value, time in milliseconds and step."""
R = TypeVar("R")


class _Outage(Exception):
    """A call has failed, and may succeed later."""

    def __init__(self, *, total: bool) -> None:
        self.total = total
        """Whether other calls fail too."""


class BufferedClient:
    """Buffers a launch's writes. `patience` gives the seconds of an outage that it may wait out."""

    def __init__(self, direct: MlflowClient, store: Store, patience: Callable[[], float]) -> None:
        self._direct, self._store, self._patience = direct, store, patience
        self.pending: list[Write] = []
        self.refused: list[Exception] = []
        """Why writes were turned down by a store that was answering."""
        self.last_error = ""
        """Why the latest write that had to wait was not taken."""
        self._failures = 0
        """In a row, with nothing taken in between."""
        self._down_since = self._next_try = 0.0
        self._warned = False

    def create_run(
        self, experiment: str, name: str, tags: Mapping[str, str]
    ) -> tuple[str, str | None]:
        """The new run's id, and its address if there is a server."""
        found = self._call_now(lambda: experiment_id(self._direct, experiment))
        tags = _storable({**tags, LAUNCH_TAG: self._store.launch or ""})
        run = self._call_now(lambda: self._direct.create_run(found, None, tags, redact(name)))
        server = dashboard_url(self._direct.tracking_uri)
        return run.info.run_id, server and server + run_page(found, run.info.run_id)

    def log_batch(
        self,
        run: str,
        points: Sequence[Point] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Of any size: MLflow's client splits it."""
        metrics = [(valid_key(name), *rest) for name, *rest in points]
        self.enqueue(run=run, metrics=metrics, params=_storable(params), tags=_storable(tags))

    def log_text(self, run: str, text: str, name: str) -> None:
        self.enqueue(run=run, file=name, folder=None, data=encoded(redact(text).encode()))

    def log_folder(self, run: str, source: Path, destination: str) -> None:
        for file in sorted(path for path in source.rglob("*") if path.is_file()):
            data = file.read_bytes()
            with suppress(UnicodeDecodeError):
                data = redact(data.decode()).encode()
            folder = Path(destination, file.parent.relative_to(source)).as_posix()
            self.enqueue(run=run, file=file.name, folder=folder, data=encoded(data))

    def set_terminated(self, run: str, status: str) -> None:
        self.enqueue(run=run, status=status, time=int(time.time() * 1000))

    def enqueue(self, **write: Any) -> None:
        self.pending.append(write)
        if not self._failures:
            self.flush()

    def flush(self) -> None:
        """Send the writes that wait, unless the store has only just failed to take one."""
        if time.monotonic() >= self._next_try:
            self._send_pending()

    def finish(self) -> None:
        """Send them all, or keep trying until patience runs out."""
        self._send_pending()
        while self.pending and self._wait_for_retry():
            self._send_pending()

    def _send_pending(self) -> None:
        held: set[str] = set()
        writes, self.pending = self.pending, []
        stopped = False
        for write in writes:
            if stopped or kind_of(write) in held:
                self.pending.append(write)
                continue
            try:
                self._attempt(partial(send, self._direct, self._store, write))
            except _Outage as outage:
                # Where only the artifacts' storage is down, for one, the metrics still go out.
                held.add(kind_of(write))
                stopped = outage.total
                self.pending.append(write)
            except Exception as error:
                self.refused.append(error)
        if self.pending:
            self._fail()
        elif writes:
            self._failures = 0
            if self._warned:
                warn("the tracking store answers again")
            self._warned = False

    def _call_now(self, call: Callable[[], R]) -> R:
        """For a call whose answer is needed, and which so cannot be put off."""
        while not self._failures or self._wait_for_retry():
            try:
                return self._attempt(call)
            except _Outage:
                self._fail()
        raise PlaitError("the tracking store stopped answering before a run could be made")

    def _attempt(self, call: Callable[[], R]) -> R:
        # The store may have come back between the failure and the question whether it answers.
        for last in (False, True):
            try:
                answer = call()
                break
            except Exception as error:
                answers = self._answers()
                if not answers or is_outage(error):
                    self.last_error = first_cause(error)
                    raise _Outage(total=not answers) from error
                if last:
                    raise
        self._failures, self._next_try = 0, 0.0
        return answer

    def _answers(self) -> bool:
        with suppress(Exception):
            self._direct.search_experiments(max_results=1)
            return True
        return False

    def _fail(self) -> None:
        if not self._failures:
            self._down_since = time.monotonic()
        self._failures += 1
        self._next_try = time.monotonic() + backoff(self._failures)
        if self._failures > 1 and not self._warned:
            goes_on = "the run goes on, and its log is kept"
            warn(f"the tracking store does not answer ({self.last_error}); {goes_on}")
            self._warned = True

    def _wait_for_retry(self) -> bool:
        """Wait until the next try is due. False if patience runs out first."""
        while time.monotonic() - self._down_since < self._patience():
            if time.monotonic() >= self._next_try:
                return True
            time.sleep(0.05)
        return False


def warn(text: str) -> None:
    print(f"[tracking] {redact(text)}", file=sys.stderr, flush=True)


def _storable(values: Mapping[str, str] | None) -> dict[str, str]:
    return scrub({valid_key(key): fitted(value) for key, value in (values or {}).items()})
