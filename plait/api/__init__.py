"""Launching and planning from Python, with the overrides of the command line."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from plait.api.composition import App
from plait.pipelines.plan import compile_plan
from plait.pipelines.preview import preview
from plait.pipelines.trial import Trial
from plait.services.launch import launch, open_store


def run(overrides: Sequence[str] | str = (), *, config_dir: str | None = None) -> dict[str, Any]:
    """Run a manifest, and give what its `result.json` holds. A failed step raises its error."""
    source, output = App(config_dir).job(_listed(overrides))
    trial = Trial(compile_plan(source))
    launch([(trial, output)])
    if trial.errors:
        raise trial.errors[0]
    return trial.result.to_json()


def plan(overrides: Sequence[str] | str = (), *, config_dir: str | None = None) -> dict[str, Any]:
    """Check a manifest, and give what `plait plan --json` prints."""
    compiled = compile_plan(App(config_dir).compose(_listed(overrides)))
    return preview(compiled, open_store(compiled))


def _listed(overrides: Sequence[str] | str) -> list[str]:
    return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
