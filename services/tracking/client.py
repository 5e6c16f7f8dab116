"""Opens MLflow's store: by default a SQLite file in PLAIT_HOME."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from filelock import FileLock

from plait.credentials import redact
from plait.errors import InputError
from plait.pipelines.planning.manifest import Tracking
from plait.pipelines.store.home import home, writable_home
from plait.services.environment import environment, log_level, unless_set
from plait.services.privacy import NO_TELEMETRY
from plait.services.tracking.outages import first_cause, patiently

if TYPE_CHECKING:
    from mlflow import MlflowClient

MODEL_NAME, CHECKPOINT_FOLDER = "model", "checkpoint"
# Without this, or the tag, the dashboard opens in its layout for tracing LLM applications.
LAYOUT = "workflowType=machine_learning"
_KIND_TAG, _KIND = "mlflow.experimentKind", "custom_model_development"
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
_ANSWER_SECONDS = 20
_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
_DEFAULTS = {
    # MLflow would try a dead server for four minutes. Plait has its own way to outlast an outage.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    TIMEOUT_VARIABLE: str(_ANSWER_SECONDS),
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def tracking_uri(settings: Tracking | None = None) -> str:
    given = (settings and settings.uri) or os.environ.get("MLFLOW_TRACKING_URI")
    return given or f"sqlite:///{home() / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def tracking_id(uri: str) -> str:
    """Stands for a tracking store, whatever the credentials that it is opened with."""
    return hashlib.sha256(re.sub(r"://[^/]*@", "://", uri).rstrip("/").encode()).hexdigest()[:16]


@contextmanager
def mlflow_settings() -> Iterator[None]:
    """Make every call of MLflow inside. It reads its variables anew at each, telemetry's too."""
    variables = unless_set(_DEFAULTS) | NO_TELEMETRY
    level = variables["MLFLOW_LOGGING_LEVEL"].upper()
    with environment(variables), log_level("mlflow", level), log_level("alembic", level):
        yield


@mlflow_settings()
def open_client(uri: str) -> MlflowClient:
    """A client of a store that has just answered."""
    writable_home()  # Here, since its failure is not MLflow's.
    from mlflow import MlflowClient

    try:
        if uri.startswith(_DATABASE_SERVERS):
            _connect_once(uri)
        with _setting_up():
            client = MlflowClient(uri, uri)
        patiently(lambda: client.search_experiments(max_results=1))
    except Exception as error:  # From HTTP, from any database's driver, or from MLflow itself.
        raise _unusable(uri, error) from None
    return client


def experiment_id(client: MlflowClient, name: str) -> str:
    with _setting_up():
        if not (experiment := client.get_experiment_by_name(name)):
            # Without a server, MLflow would put artifacts under the current folder.
            location = None if is_server(client.tracking_uri) else (home() / "mlruns").as_uri()
            try:
                client.create_experiment(name, location, {_KIND_TAG: _KIND})
            except Exception:  # The lock is this machine's, and another may have been quicker.
                if not client.get_experiment_by_name(name):
                    raise
            experiment = client.get_experiment_by_name(name)
    assert experiment
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"the MLflow experiment {name!r} has been deleted",
            place="tracking.experiment",
            hint="restore it, or choose another name",
        )
    check_artifact_root(experiment.artifact_location)
    if _KIND_TAG not in experiment.tags:
        with suppress(Exception):  # It may be a colleague's, and not this user's to change.
            client.set_experiment_tag(experiment.experiment_id, _KIND_TAG, _KIND)
    return experiment.experiment_id


def run_page(experiment: str, run: str) -> str:
    """Its path in the dashboard."""
    return f"/#/experiments/{experiment}/runs/{run}?{LAYOUT}"


def dashboard_url(uri: str) -> str | None:
    """Where people find the server, which a cluster's nodes may know by another name."""
    url = os.environ.get("PLAIT_DASHBOARD_URL") or uri
    is_web = url.startswith(("http://", "https://"))
    return re.sub(r"://[^/]*@", "://", url).rstrip("/") if is_web else None


def check_artifact_root(location: str) -> None:
    """MLflow's client reaches such a root itself, and finds boto3 missing only when it writes."""
    if location.startswith("s3://") and not find_spec("boto3"):
        raise InputError(
            f"MLflow keeps the artifacts in {location}, which takes boto3",
            place="tracking",
            hint="pip install 'plait[s3]'",
        )


def valid_key(name: str) -> str:
    """`name`, or if MLflow would refuse it, a spelling that no other name gets."""
    cleaned = "/".join(re.sub(r"[^\w\-. :]|^\.+$|^\.\.|^$", "_", part) for part in name.split("/"))
    if cleaned == name and len(name) <= _LONGEST_KEY:
        return name
    return f"{cleaned[: _LONGEST_KEY - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def fitted(value: str) -> str:
    """MLflow would cut a long value without a sign."""
    value = redact(value)  # First, since half a credential would no longer be known for one.
    mark = " ... (cut; see the run's artifacts)"
    return value if len(value) <= _LONGEST_VALUE else value[: _LONGEST_VALUE - len(mark)] + mark


def _connect_once(uri: str) -> None:
    """MLflow would try a dead database for over a minute."""
    from sqlalchemy import NullPool, create_engine

    limit = {} if uri.startswith("mssql") else {"connect_timeout": _ANSWER_SECONDS}
    create_engine(uri, poolclass=NullPool, connect_args=limit).connect().close()


def _unusable(uri: str, error: BaseException) -> InputError:
    words = first_cause(error)
    hint = "start it, or name another there or in MLFLOW_TRACKING_URI"
    if "Host header" in words:
        hint = "add this host name to the server's MLFLOW_SERVER_ALLOWED_HOSTS"
    return InputError(f"cannot use MLflow at {uri}: {words}", place="tracking.uri", hint=hint)


def _setting_up() -> FileLock:
    """Two processes that create one database or experiment at once would crash."""
    return FileLock(home() / "mlflow.lock")
