"""Sends a run's model to MLflow as a logged model, and registers it. Either may be done twice."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric, Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from plait.errors import PlaitError
from plait.pipelines.store import Store
from plait.pipelines.store.remote import fetch
from plait.services.environment import environment
from plait.services.tracking.client import CHECKPOINT_FOLDER, MODEL_NAME, TIMEOUT_VARIABLE

# A server answers an upload only once it has passed the whole file on to its own storage.
_UPLOAD_SECONDS, _SLOWEST_BYTES_A_SECOND = 120, 2**20


def model_of(client: MlflowClient, run: Run) -> LoggedModel | None:
    """Whether or not all of its files have arrived."""
    its_own = f"name = '{MODEL_NAME}' AND source_run_id = '{run.info.run_id}'"
    return next(iter(client.search_logged_models([run.info.experiment_id], its_own)), None)


def is_ready(model: LoggedModel) -> bool:
    return str(model.status) == "READY"


def send_model(
    client: MlflowClient,
    store: Store,
    run_id: str,
    artifact: str,
    stored: Sequence[str],
    written: Mapping[str, str],
    upload: bool = True,
    task: str | None = None,
    scores: Sequence[str] = (),
    checkpoint: Mapping[str, str] | None = None,
) -> None:
    """`stored` names files of an artifact in the store, and `written` holds the model's others.

    `checkpoint` has the address of each further file that it takes to go on training.
    """
    if not set(stored) <= set((store.describe(artifact) or {}).get("files", ())):
        raise PlaitError(f"the model of run {run_id} is no longer in the store, so is not logged")
    run = client.get_run(run_id)
    is_local, model = folder_of(run.info.artifact_uri), model_of(client, run)
    if (model and is_ready(model)) or not (upload or is_local):
        return
    model = model or client.create_logged_model(
        run.info.experiment_id, MODEL_NAME, run_id, params=run.data.params, model_type=task
    )
    for file in (fetch(f"{store.address(artifact)}/{name}") for name in stored):
        if not _link(file, model.artifact_location):
            with _time_for(file):
                client.log_model_artifact(model.model_id, str(file))
    with TemporaryDirectory() as scratch:
        for name, data in written.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(base64.b64decode(data))
        client.log_model_artifacts(model.model_id, scratch)
    for name, address in checkpoint.items() if checkpoint and not is_local else ():
        with _time_for(file := fetch(address)):
            client.log_artifact(run_id, str(file), Path(CHECKPOINT_FOLDER, name).parent.as_posix())
    client.log_batch(run_id, list(_scores(client, run_id, scores, model.model_id)))
    if not (run.outputs and run.outputs.model_outputs):
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    client.finalize_logged_model(model.model_id, "READY")


def send_registration(client: MlflowClient, run_id: str, name: str, digest: str) -> None:
    """A rerun that gives the latest version's model adds no version."""
    if not ((model := model_of(client, client.get_run(run_id))) and is_ready(model)):
        raise PlaitError(f"the model of run {run_id} was not logged, so it is not registered")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    versions = client.get_registered_model(name).latest_versions or []
    latest = max(versions, key=lambda version: int(version.version), default=None)
    same = latest and latest.tags.get("plait.digest") == digest and _has_its_run(client, latest)
    if not latest or not same:
        # A database would look a `models:/` source up in the process's default MLflow.
        source, tags = model.artifact_location, {"plait.digest": digest}
        latest = client.create_model_version(name, source, run_id, tags, model_id=model.model_id)
    client.set_tag(run_id, "plait.registered_as", f"models:/{name}/{latest.version}")


def folder_of(artifact_uri: str) -> Path | None:
    """None for a server's, or an object store's."""
    parts = urlparse(artifact_uri)
    return Path(url2pathname(parts.path)) if parts.scheme in ("", "file") else None


def _scores(client: MlflowClient, run: str, names: Sequence[str], model: str) -> Iterator[Metric]:
    """The last point of each series once more, as the model's. The run keeps one of the two."""
    for name in names:
        if history := client.get_metric_history(run, name):
            last = max(history, key=lambda point: point.step)
            yield Metric(name, last.value, last.timestamp, last.step, model_id=model)


def _link(file: Path, artifact_uri: str) -> bool:
    """False unless the artifacts are on the file's own file system."""
    if folder := folder_of(artifact_uri):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / file.name).unlink(missing_ok=True)
            os.link(file, folder / file.name)
            return True
    return False


@contextmanager
def _time_for(file: Path) -> Iterator[None]:
    seconds = _UPLOAD_SECONDS + file.stat().st_size // _SLOWEST_BYTES_A_SECOND
    seconds = max(seconds, int(os.environ.get(TIMEOUT_VARIABLE, 0)))
    with environment({TIMEOUT_VARIABLE: str(seconds)}):  # MLflow has no argument for it.
        yield


def _has_its_run(client: MlflowClient, version: ModelVersion) -> bool:
    """A version's files go when its run is deleted."""
    try:
        run = version.run_id and client.get_run(version.run_id)
        return bool(run and run.info.lifecycle_stage == "active")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
