"""Where Plait keeps a project's store, tracking database and caches."""

from __future__ import annotations

import os
from contextvars import ContextVar
from pathlib import Path

manifest_store: ContextVar[str | None] = ContextVar("manifest_store", default=None)
"""The `store` of the manifest that was last compiled, in which its steps look run ids up."""


def home() -> Path:
    return Path(os.environ.get("PLAIT_HOME") or ".plait").expanduser().absolute()
