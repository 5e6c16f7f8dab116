"""Plait: checked, cached experiments from one manifest.

Each name is imported when it is first used, so that `import plait` costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from plait.errors import InputError, PlaitError, StepError

if TYPE_CHECKING:
    from plait.backends.call import call

_HOMES = {"call": "plait.backends.call"}

__all__ = ["InputError", "PlaitError", "StepError", "call"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
