"""Launches that have several trials: a grid given with `-m`, or a search given in the manifest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from plait.api.composition import App
from plait.api.progress import SweepLines, announce
from plait.errors import InputError, PlaitError, suggest
from plait.pipelines.planning.manifest import Composed
from plait.pipelines.planning.plan import Plan, compile_plan
from plait.pipelines.scheduling.sweep import Referee, Sweep, varied
from plait.pipelines.scheduling.trial import Trial
from plait.services.launch import Launch


def plan_grid(app: App, overrides: Sequence[str]) -> Sweep:
    jobs, output = app.jobs(overrides)
    trials = checked_trials([source for source, _ in jobs])
    for trial, (_, folder) in zip(trials, jobs, strict=True):
        trial.output = folder
    return Sweep(trials[0].plan, output, tuple(overrides), trials)


def checked_trials(sources: Sequence[Composed]) -> list[Trial]:
    """Every trial of a grid is checked before any is run."""
    latest: dict[str, Plan] = {}
    trials = []
    for source, own in zip(sources, varied([each.overrides for each in sources]), strict=True):
        settings = source.but_for_seed
        latest[settings] = plan = _compiled(source, own, latest.get(settings))
        trials.append(Trial(plan, varied=own))
    manifests = [trial.plan.manifest for trial in trials]
    if any(manifest.search for manifest in manifests):
        raise InputError("a search chooses its own trials", place="search", hint="leave out -m")
    for key in ("cluster", "tracking", "objective", "store"):
        if any(getattr(m, key, None) != getattr(manifests[0], key, None) for m in manifests):
            raise InputError("must be the same for all trials of a sweep", place=key)
    return trials


def plan_search(app: App, plan: Plan, output: Path) -> Sweep:
    from plait.pipelines.scheduling.search import extremes

    assert plan.manifest.search
    overrides, points = plan.source.overrides, extremes(plan.manifest.search)
    ends = [_compiled(app.compose([*overrides, *own]), own) for own in points]
    return Sweep(plan, output, overrides, extremes=ends)


def run_sweep(app: App, sweep: Sweep, *, shown: bool = False) -> None:
    """A trial's failure is left in it. Scores that do not compare are an error of the sweep."""
    with Launch(sweep.plans, sweep, announce if shown else None) as launch:
        referee = Referee(sweep, launch.stop)
        searching = sweep.plan.manifest.search
        for trials in _rounds(app, sweep, launch) if searching else [sweep.trials]:
            for trial in trials:
                trial.observers += [SweepLines(trial)] if shown else []
                trial.observers.append(referee)
            launch.run(trials)
            if sweep.refusal:
                raise sweep.refusal
        _check_registration(sweep)


def _check_registration(sweep: Sweep) -> None:
    reported = {name for trial in sweep.trials for name in trial.result.metrics}
    finished = any(trial.result.status == "finished" for trial in sweep.trials)
    if sweep.plan.manifest.tracking.register_as and finished and not sweep.ranking()[0].finished:
        raise InputError(
            f"no setting has a result for {sweep.metric}, so none is registered",
            place="objective.metric",
            hint="" if sweep.metric in reported else suggest(sweep.metric, reported),
        )


def _rounds(app: App, sweep: Sweep, launch: Launch) -> Iterator[list[Trial]]:
    """Each round of a search, which is to be run before the next is asked for."""
    from plait.pipelines.scheduling.search import Searcher

    assert sweep.plan.manifest.search
    searcher = Searcher(sweep.plan.manifest.search, sweep.objective)
    while asked := searcher.ask():
        trials = [_searched(app, sweep, own) for own in asked]
        searcher.watch(trials, launch.stop)
        yield trials
        searcher.tell(trials)


def _searched(app: App, sweep: Sweep, own: Sequence[str]) -> Trial:
    source = app.compose([*sweep.overrides, *own, "search=null"])
    output = sweep.output / str(len(sweep.trials))
    try:
        trial = Trial(compile_plan(source), output=output, varied=tuple(own))
    except InputError as error:  # One point inside the ranges, such as heads that do not divide.
        trial = Trial(sweep.plan, output=output, varied=tuple(own))
        trial.errors.append(error)
    sweep.trials.append(trial)
    return trial


def _compiled(source: Composed, own: Sequence[str], other_seed: Plan | None = None) -> Plan:
    try:
        return other_seed.with_seed_of(source) if other_seed else compile_plan(source)
    except PlaitError as error:
        error.message += f" (with {' '.join(own)})" if own else ""
        raise
