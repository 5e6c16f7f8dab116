"""Reads a run back from MLflow, which is all that a colleague's machine may share with it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from plait.credentials import redact
from plait.errors import InputError, PlaitError
from plait.pipelines.metrics.evidence import EVIDENCE_FILE, Evidence
from plait.pipelines.store import Store
from plait.pipelines.store.formats import decode
from plait.pipelines.store.run_index import LAST, is_id_prefix, is_run_id, refers_to
from plait.pipelines.store.runs import RunResult
from plait.services.tracking.client import check_artifact_root, mlflow_settings, open_client
from plait.services.tracking.outages import patiently
from plait.services.tracking.provenance import (
    CONTEXT_TAG,
    MANIFEST_FILE,
    PROVENANCE_FILE,
    Provenance,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_MOST_RUNS = 1000
_ONLY_CHARTED = ("system/", "Loss/")


class LoggedRuns:
    """The runs that Plait has logged to one MLflow."""

    def __init__(self, uri: str) -> None:
        self._uri, self.client = uri, open_client(uri)

    def matching(self, reference: str) -> Iterator[RunResult]:
        """As their summaries."""
        # `_` stands for any character, so that nothing of the user's needs quoting.
        pattern = re.sub(r"[^A-Za-z0-9]", "_", reference)
        filters = [""] if reference == LAST else [f"attributes.run_name LIKE '{pattern}%'"]
        if is_id_prefix(reference):
            filters.append(f"attributes.run_id LIKE '{pattern}%'")
        found = {run.info.run_id: run for text in filters for run in self._search(text)}
        summaries = map(self.summary, filter(_is_trial, found.values()))
        return (summary for summary in summaries if refers_to(reference, summary))

    @mlflow_settings()
    def newest_first(self, store: Store) -> list[RunResult]:
        self.mark_dead_runs(store)
        search = partial(self.client.search_runs, self._experiments(), max_results=_MOST_RUNS)
        pages = [patiently(search)]
        while token := pages[-1].token:
            pages.append(patiently(partial(search, page_token=token)))
        return [self.summary(run) for page in pages for run in page if _is_trial(run)]

    @mlflow_settings()
    def mark_dead_runs(self, store: Store) -> None:
        from plait.services.tracking.recovery import recover

        recover(self.client, store)

    @staticmethod
    def summary(run: Run) -> RunResult:
        """Without its steps. A series counts as a metric, by its last point."""
        info, tags = run.info, run.data.tags
        metrics = {k: v for k, v in run.data.metrics.items() if not k.startswith(_ONLY_CHARTED)}
        status: Any = tags.get("plait.status", info.status.lower())
        summary = RunResult(status, info.run_id, metrics)
        summary.name, summary.started = info.run_name, info.start_time / 1000
        summary.user, summary.resumed_from = tags.get("mlflow.user"), tags.get("plait.resumed_from")
        return summary

    @mlflow_settings()
    def run_at(self, uri: str) -> str:
        """The id of the run that a `runs:/` or a `models:/` URI is of."""
        from mlflow.exceptions import MlflowException

        scheme, _, path = uri.partition(":")
        name, _, version = path.strip("/").partition("/")
        try:
            run_id = name if scheme == "runs" else patiently(partial(self._source, name, version))
        except MlflowException as error:
            raise InputError(f"{uri} is not in {self._uri}: {error.message}") from None
        if not (run_id and is_run_id(run_id)):
            forms = "runs:/ID/model, models:/NAME/VERSION or models:/NAME@ALIAS"
            raise InputError(f"{uri} names no run", hint=f"write {forms}")
        return run_id

    def _source(self, name: str, version: str) -> str | None:
        if version == "latest":
            versions = self.client.get_registered_model(name).latest_versions or []
            return max(versions, key=lambda each: int(each.version)).run_id if versions else None
        if version:
            return self.client.get_model_version(name, version).run_id
        if "@" in name:
            return self.client.get_model_version_by_alias(*name.rsplit("@", 1)).run_id
        return self.client.get_logged_model(name).source_run_id if name.startswith("m-") else None

    def read(self, run_id: str) -> RunResult:
        if not (result := self.open(run_id).result):
            hint = "to use its checkpoints, name its store"
            raise InputError(f"run {run_id} has not ended, so MLflow has no result", hint=hint)
        return result

    @mlflow_settings()
    def run(self, run_id: str) -> Run:
        from mlflow.exceptions import MlflowException

        try:
            return patiently(lambda: self.client.get_run(run_id))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise PlaitError(f"cannot read run {run_id}: {redact(str(error))}") from None
            hint = "are PLAIT_HOME and MLFLOW_TRACKING_URI as they were?"
            cause = f"there is no run {run_id} in {redact(self._uri)}"
            raise InputError(cause, hint=hint) from None

    def open(self, run_id: str) -> LoggedRun:
        logged = LoggedRun(self.client, self.run(run_id))
        check_artifact_root(logged.run.info.artifact_uri)
        if not {MANIFEST_FILE, PROVENANCE_FILE} <= logged.files():
            hint = "if it is a sweep's own run, name one of its trials"
            raise InputError(f"run {run_id} has no logged manifest", hint=hint)
        return logged

    @mlflow_settings()
    def _search(self, text: str) -> list[Run]:
        """Newest first."""
        ids = self._experiments()
        return patiently(lambda: self.client.search_runs(ids, text, max_results=_MOST_RUNS))

    def _experiments(self) -> list[str]:
        return [each.experiment_id for each in patiently(self.client.search_experiments)]


def _is_trial(run: Run) -> bool:
    """Whether it is Plait's, and not a sweep's own, which has no params."""
    return "version.plait" in run.data.tags and bool(run.data.params)


@dataclass(frozen=True)
class LoggedRun:
    """One run's manifest, provenance and results, as MLflow has them."""

    client: MlflowClient
    run: Run

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """With its references unresolved."""
        manifest: Any = OmegaConf.to_container(OmegaConf.create(self._text(MANIFEST_FILE)))
        return manifest

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.model_validate(decode(PROVENANCE_FILE, self._text(PROVENANCE_FILE)))

    @cached_property
    def result(self) -> RunResult | None:
        """None before it has ended."""
        ended = "result.json" in self.files()
        return RunResult.from_json(json.loads(self._text("result.json"))) if ended else None

    @property
    def metrics(self) -> dict[str, float]:
        """Its results, without the last points of its series."""
        return self.result.metrics if self.result else {}

    def datasets(self, split: str) -> set[str]:
        inputs = self.run.inputs.dataset_inputs if self.run.inputs else []
        wanted = (CONTEXT_TAG, split)
        return {i.dataset.digest for i in inputs if wanted in ((t.key, t.value) for t in i.tags)}

    def evidence(self) -> dict[str, Evidence]:
        """By step, for each benchmark that finished."""
        found = {}
        for name, spec in self.manifest["steps"].items():
            path = f"{name}/{EVIDENCE_FILE}"
            is_benchmark = isinstance(spec, dict) and spec["op"].startswith("bench.")
            if is_benchmark and path in self.files(name):
                with TemporaryDirectory() as folder:
                    found[name] = Evidence.open(self._download(path, folder))
        return found

    @mlflow_settings()
    def files(self, folder: str | None = None) -> set[str]:
        listed = patiently(lambda: self.client.list_artifacts(self.run.info.run_id, folder))
        return {file.path for file in listed}

    def _text(self, path: str) -> str:
        with TemporaryDirectory() as folder:
            return self._download(path, folder).read_text("utf-8")

    @mlflow_settings()
    def _download(self, path: str, folder: str) -> Path:
        run = self.run.info.run_id
        return Path(patiently(lambda: self.client.download_artifacts(run, path, folder)))
