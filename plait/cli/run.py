"""`plait run`: a Hydra app with Hydra's own flags."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from plait.api import prepare
from plait.api.composition import App
from plait.api.progress import announce, open_display
from plait.api.sweeps import run_sweep
from plait.cli.display import print_summary, say_which_run
from plait.cli.launch_arguments import Request, described, launch_parser, parse
from plait.cli.leaderboard import print_leaderboard
from plait.credentials import redact
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial
from plait.services.launch import Launch
from plait.terminal import printable


def main(arguments: Sequence[str]) -> int:
    parser = launch_parser("run")
    args = parse(parser, arguments)
    request = Request.of(args)
    app, origin = request.app, request.origin
    if described(app, parser, args):
        return 0
    work = prepare(app, request.overrides, args.multirun)
    for reference, run_id in app.runs.ids.items():
        say_which_run(reference, run_id)
    if origin:
        for change in origin.changes(work.plans if isinstance(work, Sweep) else [work.plan]):
            print(f"[from {str(origin.reference)[:8]}] {printable(change)}", flush=True)
    return _sweep(app, work) if isinstance(work, Sweep) else _single(work)


def _single(trial: Trial) -> int:
    try:
        with open_display(trial), Launch([trial.plan], announce=announce) as launch:
            launch.run([trial])
    finally:
        if trial.result.run_id:
            print_summary(trial)
    for error in dict.fromkeys(trial.errors):
        print(f"error: {error}", file=sys.stderr)
    return max((error.exit_status for error in trial.errors), default=0)


def _sweep(app: App, sweep: Sweep) -> int:
    try:
        run_sweep(app, sweep, shown=True)
    finally:
        if sweep.run_id:
            print_leaderboard(sweep)
    failed = [trial for trial in sweep.trials if trial.errors]
    for trial in failed:
        for error in trial.errors:
            print(f"error: [{redact(' '.join(trial.varied))}] {error}", file=sys.stderr)
    if failed and len(failed) == len(sweep.trials):
        return min(error.exit_status for trial in failed for error in trial.errors)
    return 1 if failed else 0
