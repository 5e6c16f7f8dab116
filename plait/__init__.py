"""Plait: checked, cached experiments from one manifest.

Each name is imported when it is first used, so that `import plait` costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from plait.errors import InputError, PlaitError, StepError, Stopped

if TYPE_CHECKING:
    from plait.api import plan, run
    from plait.api.loading import load
    from plait.api.results import Result
    from plait.api.sessions import session
    from plait.backends.call import call
    from plait.ops import Init, Value, op
    from plait.pipelines.artifacts import Artifact, ArtifactType, Files
    from plait.pipelines.context import Context, Setting
    from plait.pipelines.data.task import PerToken, Task, task
    from plait.pipelines.data.types import Column, Dataset
    from plait.pipelines.metrics.metric import Mean, Metric, metric
    from plait.pipelines.models.folder import weights_of
    from plait.pipelines.models.model import Model
    from plait.pipelines.step import Step, step

__all__ = [
    "Artifact",
    "ArtifactType",
    "Column",
    "Context",
    "Dataset",
    "Files",
    "Init",
    "InputError",
    "Mean",
    "Metric",
    "Model",
    "PerToken",
    "PlaitError",
    "Result",
    "Setting",
    "Step",
    "StepError",
    "Stopped",
    "Task",
    "Value",
    "call",
    "load",
    "metric",
    "op",
    "plan",
    "run",
    "session",
    "step",
    "task",
    "weights_of",
]

_HOMES = {
    "plait.pipelines.models.model": ("Model",),
    "plait.pipelines.data.types": ("Column", "Dataset"),
    "plait.api.sessions": ("session",),
    "plait.api.results": ("Result",),
    "plait.api": ("plan", "run"),
    "plait.api.loading": ("load",),
    "plait.backends.call": ("call",),
    "plait.ops": ("Init", "Value", "op"),
    "plait.pipelines.artifacts": ("Artifact", "ArtifactType", "Files"),
    "plait.pipelines.context": ("Context", "Setting"),
    "plait.pipelines.metrics.metric": ("Mean", "Metric", "metric"),
    "plait.pipelines.data.task": ("PerToken", "Task", "task"),
    "plait.pipelines.models.folder": ("weights_of",),
    "plait.pipelines.step": ("Step", "step"),
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("plait.ops")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'plait' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "ops"})
