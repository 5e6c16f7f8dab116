"""Brings a run's model or checkpoint from MLflow, for a machine that does not have its store."""

from __future__ import annotations

from pathlib import Path

from mlflow.artifacts import download_artifacts

from plait.pipelines.checkpoints.checkpoint import MARKER
from plait.pipelines.store.formats import read_json
from plait.pipelines.store.found_runs import Part
from plait.services.tracking.client import CHECKPOINT_FOLDER, MODEL_NAME, mlflow_settings
from plait.services.tracking.history import LoggedRun
from plait.services.tracking.logged_models import is_ready, model_of
from plait.services.tracking.models import USAGE_FILE
from plait.services.tracking.outages import patiently


@mlflow_settings()
def download(logged: LoggedRun, part: Part, scratch: Path) -> dict[str, Path]:
    """The files of that folder by name, or none if MLflow does not have it."""
    if not (uri := _model_uri(logged)):
        return {}
    if part == "checkpoint" and CHECKPOINT_FOLDER not in logged.files():
        return {}
    model = _download(logged, uri, scratch / MODEL_NAME)
    usage = read_json(model / USAGE_FILE)
    if usage["weights"]:  # The first release logged a cached run's model without them.
        return {}
    if part == "model":
        names = usage.get("files") or [file.name for file in model.iterdir() if file.is_file()]
        return {name: model / name for name in (*names, USAGE_FILE)}
    run_id = logged.run.info.run_id
    rest = _download(logged, f"runs:/{run_id}/{CHECKPOINT_FOLDER}", scratch / CHECKPOINT_FOLDER)
    in_model = {digest: model / name for name, digest in usage["files"].items()}
    listed = read_json(rest / MARKER)["files"].items()
    files = {name: in_model.get(digest, rest / name) for name, digest in listed}
    inside = {name: file for name, file in files.items() if file.resolve().is_relative_to(scratch)}
    return {**inside, MARKER: rest / MARKER}


def _model_uri(logged: LoggedRun) -> str | None:
    if model := patiently(lambda: model_of(logged.client, logged.run)):
        return model.artifact_location if is_ready(model) else None
    # Earlier releases logged it among the run's own artifacts.
    return f"runs:/{logged.run.info.run_id}/{MODEL_NAME}" if MODEL_NAME in logged.files() else None


def _download(logged: LoggedRun, uri: str, folder: Path) -> Path:
    where = {"dst_path": str(folder), "tracking_uri": logged.client.tracking_uri}
    return Path(patiently(lambda: download_artifacts(uri, **where)))
