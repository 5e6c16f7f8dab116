"""Ray, MLflow and the hub's libraries report home by default. Nothing that Plait starts does."""

from __future__ import annotations

import os
import secrets
import site
from pathlib import Path

NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head node sends one report even when reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
"""To be set while those libraries are imported, and while they are called."""


_OWN_HOME = "PLAIT_OWN_HOME"


def quiet_head(folder: Path) -> dict[str, str]:
    """The environment for a Ray head that wants a token, and asks nobody where it is.

    A head asks the clouds' metadata addresses which one it is on, and has no flag against it. It
    skips that if its HOME holds a bootstrap file, so it gets a HOME of its own in `folder`, which
    must outlast the head.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **NO_TELEMETRY,
        "RAY_AUTH_MODE": "token",
        # These two servers ask for no token. Without a valid port, Ray goes on without them.
        "AUTOSCALER_METRIC_PORT": "-1",
        "DASHBOARD_METRIC_PORT": "-1",
        "HOME": str(folder),
        _OWN_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def restore_home() -> None:
    """In a process that such a head has started."""
    if own := os.environ.pop(_OWN_HOME, None):
        os.environ["HOME"] = own


def private_head(folder: Path) -> dict[str, str]:
    """As `quiet_head`, on loopback and with a new token, since other users can reach loopback.

    Ray opens the folder that it is given to all users, so give it only a subfolder of this one.
    """
    write_token(token := folder / "token")
    return {
        **quiet_head(folder),
        # Despite its name, this keeps Ray from trading 127.0.0.1 for the outward address on Linux.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN_PATH": str(token),
    }


def write_token(file: Path) -> None:
    file.touch(0o600)
    file.write_text(secrets.token_hex(32))
