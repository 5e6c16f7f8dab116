"""Launching and planning from Python, with the overrides of the command line."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from plait.api.composition import App
from plait.api.overrides import from_mapping
from plait.api.planning import preview_grid, preview_manifest, preview_model
from plait.api.process_state import state_restored
from plait.api.progress import PlainLines, announce
from plait.api.results import Result
from plait.api.sweeps import plan_grid, plan_search, run_sweep
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial
from plait.services.launch import Launch

Overrides: TypeAlias = Mapping[str, Any] | Sequence[str] | str
"""By key, or as the words of a command line."""


@state_restored()
def run(
    overrides: Overrides = (),
    *,
    multirun: bool = False,
    config_dir: str | None = None,
    progress: bool | None = None,
) -> Result:
    """Run a manifest, and give what its `result.json` holds. In a notebook it shows `progress`.

    A failed step raises its error. In a sweep or a search it does not: read each trial's status.
    """
    app = App(config_dir)
    work = prepare(app, _listed(app, overrides, sweep=multirun), multirun)
    shown = "ipykernel" in sys.modules if progress is None else progress
    if isinstance(work, Sweep):
        run_sweep(app, work, shown=shown)
        return Result.of(work)
    work.observers += [PlainLines()] if shown else []
    with Launch([work.plan], announce=announce if shown else None) as launch:
        launch.run([work])
    if work.errors:
        raise work.errors[0]
    return Result.of(work)


def prepare(app: App, overrides: Sequence[str], multirun: bool) -> Trial | Sweep:
    """Compose and check all that a launch is to run."""
    with app.lines_named(overrides):
        job = None if multirun else app.job(overrides)
        if job is None:
            return plan_grid(app, overrides)
        source, output = job
        plan = compile_plan(source)
        return plan_search(app, plan, output) if plan.manifest.search else Trial(plan, output)


@state_restored()
def plan(
    overrides: Overrides = (),
    *,
    multirun: bool = False,
    model: str | None = None,
    config_dir: str | None = None,
    device: str | None = None,
    mfu: float | None = None,
) -> dict[str, Any]:
    """Check a manifest, or cost a `model` alone, and give what `plait plan --json` prints."""
    app = App(config_dir)
    listed = _listed(app, overrides, sweep=multirun)
    if multirun and (model or device or mfu):
        raise InputError("model, device and mfu are for one trial", hint="leave out multirun")
    if multirun:
        return preview_grid(app, listed).to_json()
    found = preview_manifest(app, listed) if model is None else preview_model(app, model, listed)
    return found.timed(device, mfu).to_json()


def _listed(app: App, overrides: Overrides, *, sweep: bool = False) -> list[str]:
    if isinstance(overrides, Mapping):
        return list(from_mapping(overrides, sweep=sweep))
    return app.as_overrides(shlex.split(overrides) if isinstance(overrides, str) else overrides)
