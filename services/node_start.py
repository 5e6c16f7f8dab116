"""Makes this machine a node of a lasting cluster: `ray start`, with a token and no telemetry."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from plait.errors import InputError
from plait.pipelines.store.home import private_folder, writable_home
from plait.services.cluster import auth_token, default_token_file, refuse_unusable
from plait.services.environment import unless_set
from plait.services.privacy import NO_TELEMETRY, quiet_head, write_token

# On SIGTERM a node drains for at most this long. Ray's 30 seconds are too few for a checkpoint.
_DRAIN = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "870"}


def ensure_token() -> Path | None:
    """The file of a new token, if there was none."""
    _refuse_no_auth()
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or default_token_file())
    if os.environ.get("RAY_AUTH_TOKEN") or file.exists():
        return None
    file.parent.mkdir(0o700, exist_ok=True)
    write_token(file)
    return file


def start_head(options: Sequence[str]) -> NoReturn:
    """Its jobs keep their results in this folder's PLAIT_HOME, unless they are told otherwise."""
    variables = quiet_head(private_folder(writable_home() / "ray-head", "PLAIT_HOME"))
    _become_ray(["--head", *options], variables | {"PLAIT_HOME": str(writable_home())})


def join_head(address: str, options: Sequence[str]) -> NoReturn:
    _refuse_no_auth()
    if not auth_token():
        hint = f"copy the head's {default_token_file()} to this machine, or set RAY_AUTH_TOKEN"
        raise InputError("this machine does not have the cluster's token", hint=hint)
    refuse_unusable(address)
    # Or else a worker on the head's machine would unpack a job's files over its driver's.
    folder = f"/tmp/ray-{os.getpid()}"  # Short, for the paths of its sockets.
    own = [f"--address={address}", f"--temp-dir={folder}"]
    _become_ray([*own, *options], {**NO_TELEMETRY, "RAY_AUTH_MODE": "token"})


def _refuse_no_auth() -> None:
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        cause = "would let anyone who reaches this machine run code on it"
        raise InputError(cause, place="RAY_AUTH_MODE=disabled", hint="unset it")


def _become_ray(options: Sequence[str], variables: dict[str, str]) -> NoReturn:
    own = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # Or else a Mac could not join.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    if not os.environ.get("RAY_AUTH_TOKEN"):
        own |= unless_set({"RAY_AUTH_TOKEN_PATH": str(default_token_file())})
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options]
    sys.stdout.flush()
    os.execve(sys.executable, command, {**os.environ, **unless_set(_DRAIN), **variables, **own})
