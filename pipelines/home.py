"""Where Plait keeps a project's store, tracking database and caches."""

from __future__ import annotations

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("PLAIT_HOME") or ".plait").expanduser().absolute()
