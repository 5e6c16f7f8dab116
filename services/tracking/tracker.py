"""Writes one trial to one MLflow run, live."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING

from omegaconf import OmegaConf

from plait.credentials import scrub
from plait.pipelines.artifacts import ATTACHMENTS
from plait.pipelines.context import Event, Facts, Metrics, SystemMetrics
from plait.pipelines.reports.pipeline import pipeline_page
from plait.pipelines.reports.product import Product
from plait.pipelines.reports.summary import describe, run_name, trial_name
from plait.pipelines.scheduling.trial import Observer, Trial
from plait.pipelines.store.remote import fetch
from plait.services.launcher import Launcher
from plait.services.tracking import console, provenance
from plait.services.tracking.console import ConsoleLog
from plait.services.tracking.model_code import check_model_code
from plait.services.tracking.models import is_logged, log_model, register
from plait.services.tracking.provenance import MANIFEST_FILE, PROVENANCE_FILE, Provenance
from plait.services.tracking.writer import Writer

if TYPE_CHECKING:
    from plait.services.tracking.buffered_client import BufferedClient, Point

# Each write takes a core from training on this machine for a moment, whatever its size.
_SECONDS_BETWEEN_WRITES = 3
DESCRIPTION_TAG = "mlflow.note.content"
# The dashboard orders its charts by name, capitals first, so these copies open the page.
_CHARTED_FIRST = {
    "train/loss": "Loss/train",
    "validation/loss": "Loss/validation",
    "validation_sample/loss": "Loss/validation_sample",
}

Announce = Callable[[str, str | None], None]
"""Is told a launch's run id and its address, as soon as it has them."""


class Tracker(Observer):
    """Turns what happens in a trial into calls for the launch's `Writer`."""

    def __init__(
        self,
        writer: Writer,
        trial: Trial,
        launcher: Launcher,
        announce: Announce,
        parent: Future[str] | None,
    ) -> None:
        check_model_code(trial.plan)
        self._writer, self._announce, self._parent = writer, announce, parent
        self._console, self._samples = ConsoleLog(), 0
        self._points: deque[Point] = deque()
        self._tags: deque[tuple[str, str]] = deque()
        self._latest: dict[str, tuple[int, float]] = {}
        self._logged: set[str] = set()
        self._next_write: threading.Timer | None = None
        self._run = writer.submit(lambda client: self._open(client, trial, launcher))

    def on_launch(self, trial: Trial) -> None:
        self._run.result()

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        if isinstance(event, Metrics) and event.step is not None:
            values = event.values
            copies = {_CHARTED_FIRST[key]: values[key] for key in values.keys() & _CHARTED_FIRST}
            self._gather(values | copies, event.step)
        elif isinstance(event, SystemMetrics):
            self._gather({f"system/{key}": n for key, n in event.values.items()}, self._samples)
            self._samples += 1
        elif isinstance(event, Facts):
            self._tag(name, event.values)
        self._console.add_event(name, event)
        if self._console.take_turn():
            self._log_console()
        if self._points and not self._next_write:
            self._next_write = timer = threading.Timer(_SECONDS_BETWEEN_WRITES, self._write_series)
            timer.daemon = True
            timer.start()

    def on_state(self, trial: Trial, name: str) -> None:
        step, record = trial.result.steps[name], trial.records.get(name)
        tags = {"error": step.error}
        self._console.add_state(name, step)
        if step.state == "running" and trial.plan.steps[name].step.uses_backend:
            self._describe(trial)
        if record:
            replayed = step.state == "cached" and record.series
            tags |= {**record.facts, "made_by": record.run_id if replayed else None}
            if record.attachments and step.path:
                at = f"{step.path}/{ATTACHMENTS}"
                self._write(lambda client, run: client.log_folder(run, fetch(at), name))
        for key, value in trial.result.metrics.items() if record else ():
            if key not in self._logged:
                self._logged.add(key)
                self._gather_result(key, value)
        self._tag(name, {key: value for key, value in tags.items() if value})

    def on_end(self, trial: Trial) -> None:
        self._describe(trial)
        self._log_console()
        self._write(lambda client, run: self._log_outcome(client, run, trial))
        status = trial.result.status
        # A killed run has only seconds left, and a trial that a search stopped has no model.
        if status in ("finished", "failed") and (product := Product.of(trial)):
            self._write(lambda client, run: client.log_text(run, product.page(), "model.html"))
            self._log_model(product)
        self._write(lambda client, run: client.log_batch(run, tags={"plait.status": status}))
        mlflow_status = "KILLED" if status == "stopped" else status.upper()
        self._write(lambda client, run: client.set_terminated(run, mlflow_status))

    def _open(self, client: BufferedClient, trial: Trial, launcher: Launcher) -> str:
        plan = trial.plan
        tags = provenance.tags(plan, launcher, plan.source.overrides)
        if self._parent:
            tags["mlflow.parentRunId"] = self._parent.result()
        result, overrides = trial.result, plan.source.overrides
        self._name = trial_name(plan, trial.varied) if trial.varied else run_name(plan, overrides)
        run, result.url = client.create_run(plan.manifest.tracking.experiment, self._name, tags)
        result.run_id, result.name, result.started = run, self._name, time.time()
        result.user = launcher.user
        if not self._parent:
            self._announce(run, result.url)
        client.log_batch(run, params=provenance.params(plan))
        client.log_text(run, OmegaConf.to_yaml(scrub(plan.source.linked)), MANIFEST_FILE)
        self._provenance = Provenance.of(plan, launcher, {})
        client.log_text(run, self._provenance.to_text(), PROVENANCE_FILE)
        return run

    def _log_outcome(self, client: BufferedClient, run: str, trial: Trial) -> None:
        client.log_text(run, json.dumps(trial.result.to_json(), indent=2), "result.json")
        contents = provenance.contents_read(trial.plan, trial.records)
        whole = self._provenance.model_copy(update={"contents": contents})
        client.log_text(run, whole.to_text(), PROVENANCE_FILE)
        client.log_text(run, pipeline_page(trial, self._name), "pipeline.html")
        if datasets := provenance.dataset_inputs(trial):
            client.enqueue(run=run, inputs=scrub(datasets))

    def _log_model(self, product: Product) -> None:
        trial, settings = product.trial, product.trial.plan.manifest.tracking

        def upload(client: BufferedClient, run: str) -> None:
            # Of a sweep's trials, the parent uploads and registers the best.
            log_model(client, run, product, upload=not self._parent)
            if settings.register_as and trial.result.status == "finished" and not self._parent:
                register(client, run, product, settings.register_as)

        if is_logged(product):
            self._write(upload)

    def _log_console(self) -> None:
        text = self._console.text
        self._write(lambda client, run: client.log_text(run, text, console.FILE))

    def _describe(self, trial: Trial) -> None:
        self._tags.append((DESCRIPTION_TAG, describe(trial)))
        if earlier := trial.result.resumed_from:
            self._tags.append(("plait.resumed_from", earlier))
        self._write(self._flush)

    def _gather_result(self, key: str, value: float) -> None:
        """MLflow shows the point at the highest step, so a result must be its series' last."""
        update, last = self._latest.get(key, (-1, None))
        if value != last:
            self._gather({key: value}, update + 1)

    def _gather(self, values: Mapping[str, float], update: int) -> None:
        now = int(time.time() * 1000)
        for key, value in values.items():
            self._latest[key] = update, value
            self._points.append((key, value, now, update))

    def _write_series(self) -> None:
        self._next_write = None
        self._write(self._flush)

    def _tag(self, step: str, tags: Mapping[str, str]) -> None:
        self._tags += [(f"steps.{step}.{name}", value) for name, value in tags.items()]
        self._write(self._flush)

    def _flush(self, client: BufferedClient, run: str) -> None:
        """Send whatever has gathered by the time that the writer gets to it."""
        # Another thread may append meanwhile.
        points = [self._points.popleft() for _ in range(len(self._points))]
        tags = dict(self._tags.popleft() for _ in range(len(self._tags)))
        if points or tags:
            client.log_batch(run, points, tags=tags)

    def _write(self, call: Callable[[BufferedClient, str], object]) -> None:
        self._writer.submit(lambda client: call(client, self._run.result()))
