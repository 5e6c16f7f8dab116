"""Joins a Ray cluster, or starts a private one and leaves nothing of it behind."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from plait.errors import InputError, PlaitError
from plait.pipelines.planning.manifest import Cluster
from plait.services.environment import environment, log_level, unless_set
from plait.services.privacy import NO_TELEMETRY, private_head
from plait.services.signals import deaf_children

# Tasks pass small handles, never data.
_OBJECT_STORE_BYTES = 200 * 2**20
_CONNECT_SECONDS = 10
# Whatever interrupts one thread of a step on the CPU stalls them all. Nothing reads these reports,
# and Ray would otherwise put its own processes ahead of the step's.
_UNOBTRUSIVE = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    # Ten times a second by default, for objects that tasks never pass.
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
}

_running_privately = threading.Event()

TOKEN_HINT = (
    "put the cluster's token in RAY_AUTH_TOKEN, or its file in RAY_AUTH_TOKEN_PATH; "
    "for a cluster without one, set RAY_AUTH_MODE=disabled"
)


def address_of(settings: Cluster) -> str | None:
    """The cluster to join, or None for a private one."""
    address = settings.address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def auth_token() -> str | None:
    """From where Ray looks."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        try:
            return Path(path).read_text().strip()
        except OSError as error:
            raise InputError(f"{error.strerror}: {path}", place="RAY_AUTH_TOKEN_PATH") from None
    default = default_token_file()
    return default.read_text().strip() if default.is_file() else None


def default_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def is_private(settings: Cluster) -> bool:
    """Whether the steps will have this machine to themselves."""
    if not settings.ray or _running_privately.is_set():
        return True
    return not (address_of(settings) or is_connected())


@contextmanager
def connected(settings: Cluster) -> Iterator[None]:
    """Ray is usable inside. A connection that the calling program has made is left as it is."""
    if is_connected():
        yield
    elif address := address_of(settings):
        refuse_unusable(address)
        auth_token()  # Ray would abort the process over a token file that cannot be read.
        on_loopback = address.startswith(("127.", "localhost:"))
        with _session(address, NO_TELEMETRY, loopback=on_loopback):
            yield
    else:
        # Ray's socket paths go in here, and must stay under about 100 characters.
        scratch = TemporaryDirectory(prefix="plait-", dir="/tmp", ignore_cleanup_errors=True)
        with scratch as folder, _private(settings, Path(folder)):
            yield


def refuse_unusable(address: str) -> None:
    """Ray would try a dead address for minutes."""
    if "://" in address:
        dashboard = address if address.startswith("http") else "http://HEAD:8265"
        raise InputError(
            f"`plait run` joins a cluster from one of its nodes, and cannot through {address}",
            place="cluster.address",
            hint=f"use `plait submit --address {dashboard}`, or on a node give HEAD:6379",
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"cannot reach Ray at {address}: {error}",
            place="cluster.address",
            hint="give the head's HOST:PORT, or unset RAY_ADDRESS to run on this machine alone",
        ) from None


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def _session(
    address: str, variables: dict[str, str], *, loopback: bool, **options: Any
) -> Iterator[None]:
    """`variables` are for the processes that Ray starts, and are set only while it does."""
    with warnings.catch_warnings(action="ignore"):
        from plait.services.ray_internals import node_address, reread_authentication, shut_down

    with log_level("ray", logging.ERROR):
        try:
            with environment(variables), node_address(loopback=loopback):
                reread_authentication()
                _init(address, **options)
            yield
        finally:
            shut_down()
            reread_authentication()


def _init(address: str, **options: Any) -> None:
    """`ray.init`, less its handler of SIGTERM and its hook under which breakpoints do nothing."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    hook = unless_set({"PYTHONBREAKPOINT": ""})
    try:
        with environment(hook), deaf_children(), warnings.catch_warnings(action="ignore"):
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError:
        message = "the cluster asks for a token, and has not accepted one"
        raise InputError(message, place="cluster.address", hint=TOKEN_HINT) from None
    except Exception as error:  # A start that times out raises a plain one.
        raise _not_connected(error, address) from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _not_connected(error: Exception, address: str) -> PlaitError:
    if address != "local":  # Such as another version of Ray.
        return InputError(f"cannot join Ray: {error}", place="cluster.address")
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return PlaitError(
        f"a private Ray did not start: {cause}",
        place="cluster",
        hint="if this machine is busy, run again; or run without Ray, with cluster=none",
    )


@contextmanager
def _private(settings: Cluster, folder: Path) -> Iterator[None]:
    processes: list[psutil.Process] = []
    try:
        with _session(
            "local",
            private_head(folder) | _UNOBTRUSIVE,
            loopback=True,
            num_cpus=settings.cpus or int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or None,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(folder / "ray"),
        ):
            from plait.services.ray_internals import end_reporters

            try:
                end_reporters()
                _running_privately.set()
                yield
            finally:
                _running_privately.clear()
                # Ray's shutdown orphans busy workers, so they must be found before it.
                processes = _processes_of(folder)
    finally:
        processes += _processes_of(folder)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)


def _processes_of(folder: Path) -> list[psutil.Process]:
    """This process's children that belong to the cluster in `folder`, and all of theirs."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(folder) in argument for argument in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found
