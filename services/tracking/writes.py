"""Writes to MLflow as plain values, which can wait in a file. One may safely be sent twice."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from plait.pipelines.store import Store
from plait.services.tracking.logged_models import send_model, send_registration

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
        path = Path(write["folder"] or "", write["file"]).as_posix()
        client.log_stream(run, io.BytesIO(base64.b64decode(write["data"])), path)
    elif "model" in write:
        send_model(client, store, run, **write["model"])
    elif "register_as" in write:
        send_registration(client, run, write["register_as"], write["digest"])
    else:
        client.log_batch(
            run,
            [Metric(*point) for point in write["metrics"]],
            [Param(*pair) for pair in write["params"].items()],
            [RunTag(*pair) for pair in write["tags"].items()],
        )


def _dataset_input(dataset: dict[str, Any], tags: dict[str, str]) -> DatasetInput:
    return DatasetInput(Dataset(**dataset), [InputTag(*tag) for tag in tags.items()])
