"""Writes to MLflow as plain values, which can wait in a file. One may safely be sent twice."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from plait.errors import PlaitError
from plait.pipelines.store import Store
from plait.pipelines.store.remote import fetch
from plait.services.environment import environment
from plait.services.tracking.client import MODEL_FOLDER, TIMEOUT_VARIABLE

_MODEL_TAG = "mlflow.log-model.history"
# A server answers an upload only once it has passed the whole file on to its own storage.
_UPLOAD_SECONDS, _SLOWEST_BYTES_A_SECOND = 120, 2**20

Write = dict[str, Any]


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def kind_of(write: Write) -> str:
    """Writes of one kind must arrive in order. A model is registered after it is logged."""
    if "register_as" in write:
        return "model"
    return next((key for key in ("status", "inputs", "file", "model") if key in write), "batch")


def send(client: MlflowClient, store: Store, write: Write) -> None:
    run = write["run"]
    if "status" in write:
        client.set_terminated(run, write["status"], write["time"])
    elif "inputs" in write:
        client.log_inputs(run, [_dataset_input(**used) for used in write["inputs"]])
    elif "file" in write:
        _upload_data(client, run, Path(write["folder"] or "", write["file"]), write["data"])
    elif "model" in write:
        _log_model(client, store, run, **write["model"])
    elif "register_as" in write:
        _register(client, run, write["register_as"], write["digest"])
    else:
        client.log_batch(
            run,
            [Metric(*point) for point in write["metrics"]],
            [Param(*pair) for pair in write["params"].items()],
            [RunTag(*pair) for pair in write["tags"].items()],
        )


def _dataset_input(dataset: dict[str, Any], tags: dict[str, str]) -> DatasetInput:
    return DatasetInput(Dataset(**dataset), [InputTag(*tag) for tag in tags.items()])


def _log_model(
    client: MlflowClient,
    store: Store,
    run: str,
    artifact: str,
    stored: list[str],
    written: Mapping[str, str],
    summary: str,
    upload: bool = True,
) -> None:
    """`stored` names files of an artifact in the store, and `written` holds the model's others."""
    if not set(stored) <= set((store.describe(artifact) or {}).get("files", ())):
        raise PlaitError(f"the model of run {run} is no longer in the store, so it is not logged")
    logged = client.get_run(run)
    root = logged.info.artifact_uri
    if _MODEL_TAG in logged.data.tags or not (upload or _is_folder(root)):
        return
    for name in stored:
        file = fetch(f"{store.address(artifact)}/{name}")
        if not _link(file, root):
            _upload(client, run, file, MODEL_FOLDER)
    for name, data in written.items():
        _upload_data(client, run, Path(MODEL_FOLDER, name), data)
    client.set_tag(run, _MODEL_TAG, summary)


def _is_folder(artifact_uri: str) -> bool:
    return urlparse(artifact_uri).scheme in ("", "file")


def _link(file: Path, artifact_uri: str) -> bool:
    """False unless the run's artifacts are on the file's own file system."""
    if _is_folder(artifact_uri):
        target = Path(url2pathname(urlparse(artifact_uri).path), MODEL_FOLDER, file.name)
        with suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            os.link(file, target)
            return True
    return False


def _upload(client: MlflowClient, run: str, file: Path, folder: str) -> None:
    seconds = _UPLOAD_SECONDS + file.stat().st_size // _SLOWEST_BYTES_A_SECOND
    seconds = max(seconds, int(os.environ.get(TIMEOUT_VARIABLE, 0)))
    with environment({TIMEOUT_VARIABLE: str(seconds)}):  # MLflow has no argument for it.
        client.log_artifact(run, str(file), folder)


def _upload_data(client: MlflowClient, run: str, path: Path, data: str) -> None:
    client.log_stream(run, io.BytesIO(base64.b64decode(data)), path.as_posix())


def _register(client: MlflowClient, run_id: str, name: str, digest: str) -> None:
    """A rerun that gives the latest version's model adds no version."""
    run = client.get_run(run_id)
    if _MODEL_TAG not in run.data.tags:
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
        source, tags = f"{run.info.artifact_uri}/{MODEL_FOLDER}", {"plait.digest": digest}
        latest = client.create_model_version(name, source, run_id, tags)
    client.set_tag(run_id, "plait.registered_as", f"models:/{name}/{latest.version}")


def _has_its_run(client: MlflowClient, version: ModelVersion) -> bool:
    """A version's files are its run's, and go when that is deleted."""
    try:
        run = version.run_id and client.get_run(version.run_id)
        return bool(run and run.info.lifecycle_stage == "active")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
