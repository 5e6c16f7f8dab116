"""Serves MLflow's dashboard on loopback."""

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

from plait.errors import InputError, PlaitError
from plait.pipelines.home import home
from plait.pipelines.store import store_at
from plait.services.tracking.client import open_client

HOST = "127.0.0.1"


@contextmanager
def serving(uri: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """The server answers inside the block, and none of its processes outlives it."""
    if _listening(port):
        raise InputError(f"port {port} is in use", hint="choose another with --port")
    client = open_client(uri)  # Creates the database, if need be, under the lock that runs take.
    from plait.services.tracking.recovery import recover

    recover(client, store_at())
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    # The job runner is for features that Plait does not use, and takes gigabytes.
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, cwd=home(), env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while not _listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    last_words = log.read().decode(errors="replace")[-2000:]
                    raise PlaitError("MLflow's server did not start", hint=last_words)
                time.sleep(0.2)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def landing_page(uri: str) -> str:
    """The table of runs of the experiment that had the latest run."""
    client = open_client(uri)
    runs = client.search_runs([e.experiment_id for e in client.search_experiments()], max_results=1)
    # Without this, the dashboard opens in its layout for tracing LLM applications.
    layout = "workflowType=machine_learning"
    page = f"/{runs[0].info.experiment_id}/runs" if runs else ""
    return f"/#/experiments{page}?{layout}"


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
