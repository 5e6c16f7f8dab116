"""Serves MLflow's dashboard on loopback, to the user alone."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plait.credentials import redact
from plait.errors import PlaitError
from plait.pipelines.store import store_at
from plait.pipelines.store.home import home
from plait.services.loopback import guarded, listen
from plait.services.tracking.client import LAYOUT, mlflow_settings, open_client, run_page
from plait.services.tracking.proxy import forward


@dataclass(frozen=True)
class Dashboard:
    """A running dashboard."""

    address: str
    """Holds the token, without which nothing is answered."""
    process: subprocess.Popen[bytes]


@contextmanager
def serving(uri: str, port: int) -> Iterator[Dashboard]:
    """The server answers inside the block, and none of its processes outlives it."""
    listener = listen(port)
    # A socket's path must stay under about 100 characters.
    scratch = tempfile.TemporaryDirectory(prefix="plait-ui-", dir="/tmp")
    with listener, scratch as folder, mlflow_settings():
        client = open_client(uri)  # Creates the database, if need be, under the lock of runs.
        from plait.services.tracking.recovery import recover

        recover(client, store_at())
        upstream = Path(folder, "mlflow.sock")
        with (
            _mlflow_at(upstream, uri) as process,
            guarded(listener, partial(forward, upstream)) as address,
        ):
            yield Dashboard(address, process)


@contextmanager
def _mlflow_at(path: Path, uri: str) -> Iterator[subprocess.Popen[bytes]]:
    """MLflow's server on a Unix socket, and on no port."""
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1"]
    command += ["--uvicorn-opts", f"--uds {path}"]
    env = {
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": uri,  # Any user can read a command line.
        # The job runner is for features that Plait does not use, and takes gigabytes.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, cwd=home(), env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while not _listening(path):
                if server.poll() is not None:
                    log.seek(0)
                    last_words = redact(log.read().decode(errors="replace"))[-2000:]
                    raise PlaitError("MLflow's server did not start", hint=last_words)
                time.sleep(0.2)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@mlflow_settings()
def landing_page(uri: str, run: str | None = None) -> str:
    """A run's page, or else the table of runs of the experiment that had the latest."""
    client = open_client(uri)
    if run:
        return run_page(client.get_run(run).info.experiment_id, run)
    runs = client.search_runs([e.experiment_id for e in client.search_experiments()], max_results=1)
    page = f"/{runs[0].info.experiment_id}/runs" if runs else ""
    return f"/#/experiments{page}?{LAYOUT}"


def _listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
