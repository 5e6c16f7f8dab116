"""Plait: checked, cached experiments from one manifest.

Each name is imported when it is first used, so that `import plait` costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from plait.errors import InputError, PlaitError, StepError

if TYPE_CHECKING:
    from plait.api import plan, run
    from plait.api.loading import load
    from plait.backends.call import call
    from plait.ops import Value, op
    from plait.pipelines.artifacts import Artifact
    from plait.pipelines.context import Context
    from plait.pipelines.data.task import PerToken, Task, task
    from plait.pipelines.metrics.metric import Mean, Metric, metric
    from plait.pipelines.models.folder import weights_of
    from plait.pipelines.step import Step, step

__all__ = [
    "Artifact",
    "Context",
    "InputError",
    "Mean",
    "Metric",
    "PerToken",
    "PlaitError",
    "Step",
    "StepError",
    "Task",
    "Value",
    "call",
    "load",
    "metric",
    "op",
    "plan",
    "run",
    "step",
    "task",
    "weights_of",
]

_HOMES = {
    "plait.api": ("plan", "run"),
    "plait.api.loading": ("load",),
    "plait.backends.call": ("call",),
    "plait.ops": ("Value", "op"),
    "plait.pipelines.artifacts": ("Artifact",),
    "plait.pipelines.context": ("Context",),
    "plait.pipelines.metrics.metric": ("Mean", "Metric", "metric"),
    "plait.pipelines.data.task": ("PerToken", "Task", "task"),
    "plait.pipelines.models.folder": ("weights_of",),
    "plait.pipelines.step": ("Step", "step"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'plait' has no attribute {name!r}")
