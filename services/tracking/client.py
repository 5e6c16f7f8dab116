"""Opens MLflow's store: by default a SQLite file in PLAIT_HOME."""

from __future__ import annotations

import hashlib
import logging
import os
import re
from typing import TYPE_CHECKING

from filelock import FileLock

from plait.errors import InputError
from plait.pipelines.home import home
from plait.pipelines.manifest import Tracking
from plait.services.privacy import silence

if TYPE_CHECKING:
    from mlflow import MlflowClient

_LONGEST_KEY, _LONGEST_VALUE = 250, 6000


def tracking_uri(settings: Tracking | None = None) -> str:
    given = (settings and settings.uri) or os.environ.get("MLFLOW_TRACKING_URI")
    return given or f"sqlite:///{home() / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def open_client(uri: str) -> MlflowClient:
    silence()
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.ERROR)
    with _setting_up():
        return MlflowClient(uri, uri)


def experiment_id(client: MlflowClient, name: str) -> str:
    with _setting_up():
        if not (experiment := client.get_experiment_by_name(name)):
            # Without a server, MLflow would put artifacts under the current folder.
            location = None if is_server(client.tracking_uri) else (home() / "mlruns").as_uri()
            return client.create_experiment(name, location)
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"the MLflow experiment {name!r} has been deleted",
            place="tracking.experiment",
            hint="restore it, or choose another name",
        )
    return experiment.experiment_id


def valid_key(name: str) -> str:
    """`name`, or if MLflow would refuse it, a spelling that no other name gets."""
    cleaned = "/".join(re.sub(r"[^\w\-. :]|^\.+$|^\.\.|^$", "_", part) for part in name.split("/"))
    if cleaned == name and len(name) <= _LONGEST_KEY:
        return name
    return f"{cleaned[: _LONGEST_KEY - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def fitted(value: str) -> str:
    """MLflow would cut a long value without a sign."""
    mark = " ... (cut; see the run's artifacts)"
    return value if len(value) <= _LONGEST_VALUE else value[: _LONGEST_VALUE - len(mark)] + mark


def _setting_up() -> FileLock:
    """Two processes that create one database or experiment at once would crash."""
    return FileLock(home() / "mlflow.lock")
