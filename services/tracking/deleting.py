"""Deletes a run from MLflow, the indexes and the store, and leaves what other runs need."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from plait.errors import InputError
from plait.pipelines.store import Store, pruning
from plait.pipelines.store.home import home
from plait.pipelines.store.pruning import Link, StoreEntry
from plait.pipelines.store.runs import RunResult
from plait.pipelines.store.volume import Volume
from plait.services.tracking.client import mlflow_settings
from plait.services.tracking.logged_models import folder_of, model_of

_PARENT_TAG = "mlflow.parentRunId"


@dataclass(frozen=True)
class Deletion:
    """All that goes with one run."""

    client: MlflowClient
    store: Store
    run: Run

    @mlflow_settings()
    def check(self) -> None:
        """Refuse if it is in use, or if something would break without it."""
        run_id = self.run.info.run_id
        if self.run.info.status == "RUNNING":
            raise InputError(f"run {run_id} is running", hint="stop it first")
        for version in self.client.search_model_versions(f"run_id = '{run_id}'"):
            cause = f"the model of run {run_id} is registered as {version.name}/{version.version}"
            raise InputError(cause, hint="delete that version in MLflow first")
        stored = dict(self.store.volume.read_all("runs"))
        for other, fields in stored.items():
            if other != run_id and _needs(RunResult.from_json(fields), run_id, stored.get(run_id)):
                raise InputError(f"run {other} needs run {run_id}", hint="delete that one first")

    @mlflow_settings()
    def carry_out(self, *, dry_run: bool) -> int:
        """The bytes that come free."""
        run_id = self.run.info.run_id
        model = model_of(self.client, self.run)
        places = [self.run.info.artifact_uri, *([model.artifact_location] if model else [])]
        logged = StoreEntry(run_id, "artifact", "", tuple(self._links(places)), 0)
        doomed = pruning.only_used_by(self.store, run_id)
        if not dry_run:
            doomed = list(pruning.prune(self.store, doomed))
            for place in places:
                self._repository(place).delete_artifacts()
            if model:
                self.client.delete_logged_model(model.model_id)
            self.client.delete_run(run_id)
            for volume in (Volume(str(home())), self.store.volume):
                for folder in ("runs", "imports", "found/runs", "found/model", "found/checkpoint"):
                    volume.remove(f"{folder}/{run_id}.json")
        return sum(pruning.freed_by([*doomed, logged])) + self._empty_sweep(dry_run=dry_run)

    def _empty_sweep(self, *, dry_run: bool) -> int:
        """A sweep's own run goes with its last trial."""
        if dry_run or not (parent := self.run.data.tags.get(_PARENT_TAG)):
            return 0
        its_trials = f"tags.`{_PARENT_TAG}` = '{parent}'"
        if self.client.search_runs([self.run.info.experiment_id], its_trials, max_results=1):
            return 0
        return replace(self, run=self.client.get_run(parent)).carry_out(dry_run=False)

    def _links(self, places: list[str]) -> Iterator[Link]:
        for place in places:
            if folder := folder_of(place):
                yield from pruning.links_of(Path(folder).rglob("*"))
                continue
            repository, folders = self._repository(place), [""]
            while folders:
                for file in repository.list_artifacts(folders.pop() or None):
                    folders += [file.path] * file.is_dir
                    yield Link((place, file.path), file.file_size or 0)

    def _repository(self, place: str) -> ArtifactRepository:
        return get_artifact_repository(place, self.client.tracking_uri)


def _needs(other: RunResult, run_id: str, fields: dict[str, object] | None) -> bool:
    """An unfinished run finds its source again by id when it goes on.

    In format 1, which has no `started`, a cached rerun's logged model points to the first run's.
    """
    if run_id in other.uses and other.status in ("running", "killed"):
        return True
    if other.started or not fields or (own := RunResult.from_json(fields)).started:
        return False
    made = {
        step.key for step in own.steps.values() if (step.op, step.state) == ("train.fit", "ran")
    }
    return any(step.key in made for step in other.steps.values() if step.state == "cached")
