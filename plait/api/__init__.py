"""Launching and planning from Python, with the overrides of the command line."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from plait.api.composition import App
from plait.api.planning import preview_grid, preview_manifest, preview_model
from plait.api.process_state import state_restored
from plait.api.sweeps import plan_grid, plan_search, run_sweep
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial
from plait.services.launch import Launch


@state_restored()
def run(
    overrides: Sequence[str] | str = (), *, multirun: bool = False, config_dir: str | None = None
) -> dict[str, Any]:
    """Run a manifest, and give what its `result.json` holds.

    A failed step raises its error. In a sweep or a search it does not: read each trial's status.
    """
    app = App(config_dir)
    work = prepare(app, _listed(overrides), multirun)
    if isinstance(work, Sweep):
        run_sweep(app, work)
        return work.to_json()
    with Launch([work.plan]) as launch:
        launch.run([work])
    if work.errors:
        raise work.errors[0]
    return work.result.to_json()


def prepare(app: App, overrides: Sequence[str], multirun: bool) -> Trial | Sweep:
    """Compose and check all that a launch is to run."""
    job = None if multirun else app.job(overrides)
    if job is None:
        return plan_grid(app, overrides)
    source, output = job
    compiled = compile_plan(source)
    return (
        plan_search(app, compiled, output) if compiled.manifest.search else Trial(compiled, output)
    )


@state_restored()
def plan(
    overrides: Sequence[str] | str = (),
    *,
    multirun: bool = False,
    model: str | None = None,
    config_dir: str | None = None,
    device: str | None = None,
    mfu: float | None = None,
) -> dict[str, Any]:
    """Check a manifest, or cost a `model` alone, and give what `plait plan --json` prints."""
    app, listed = App(config_dir), _listed(overrides)
    if multirun and (model or device or mfu):
        raise InputError("model, device and mfu are for one trial", hint="leave out multirun")
    if multirun:
        return preview_grid(app, listed).to_json()
    found = preview_manifest(app, listed) if model is None else preview_model(app, model, listed)
    return found.timed(device, mfu).to_json()


def _listed(overrides: Sequence[str] | str) -> list[str]:
    return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
