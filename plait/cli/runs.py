"""`plait runs`: list runs, newest first, or delete some."""

from __future__ import annotations

import argparse
import json
import math
import operator
import re
import time
from collections.abc import Sequence

from plait.cli.display import number, print_table
from plait.errors import InputError, suggest
from plait.pipelines.metrics.evidence import is_bound
from plait.pipelines.metrics.names import declaration
from plait.pipelines.reports.summary import headline_metrics
from plait.pipelines.store import store_at
from plait.pipelines.store.runs import RunResult
from plait.pipelines.training.budget import in_words
from plait.services.launcher import current_user
from plait.services.runs import RunFinder

_STATUSES = ("running", "finished", "failed", "killed", "stopped")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_USUAL_ROWS, _USUAL_METRICS, _NAME_WIDTH = 20, 3, 48


def main(arguments: Sequence[str]) -> int:
    args = (parser := _parser()).parse_intermixed_args(arguments)
    if (args.action == "delete") != bool(args.runs):
        parser.error("delete takes one or more runs, and list takes none")
    finder = RunFinder(args.store)
    if args.action == "delete":
        _delete(finder, args)
        return 0
    runs = finder.mlflow().newest_first(store_at(args.store)) if finder.has_mlflow() else []
    chosen = _chosen(runs, args)
    shown = chosen[: args.limit or (None if args.json else _USUAL_ROWS)]
    if args.json:
        fields = ("run_id", "name", "user", "status", "started", "metrics")
        print(json.dumps([{key: getattr(run, key) for key in fields} for run in shown], indent=2))
        return 0
    _print(shown, [_metric(name, runs) for name in filter(None, (args.sort, *args.metric))])
    if len(shown) < len(chosen) or not shown:
        print(f"{len(shown)} of {len(chosen)} run(s)" + "; --limit shows more" * bool(shown))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("plait runs", description=__doc__)
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "delete"))
    add("runs", nargs="*", metavar="RUN", help="to delete: an id, a prefix, a name or `last`")
    add("--name", metavar="TEXT", help="only those whose name has this in it")
    add("--user", help="only this user's")
    add("--status", choices=_STATUSES)
    add("--where", action="append", default=[], metavar="TEST", help="as 'accuracy>0.9'")
    add("--sort", metavar="METRIC", help="the best first")
    add("--metric", action="append", default=[], help="show this one too")
    add("--limit", "-n", type=int, metavar="N", help=f"by default {_USUAL_ROWS}, or all as JSON")
    add("--json", action="store_true")
    add("--store", help="a folder or URL; by default PLAIT_STORE, or the one in PLAIT_HOME")
    add("--dry-run", action="store_true", help="only say what delete would free")
    add("--any-user", action="store_true", help="delete a run that is not yours")
    return parser


def _chosen(runs: Sequence[RunResult], args: argparse.Namespace) -> list[RunResult]:
    chosen = [
        run
        for run in runs
        if (args.name or "") in (run.name or "")
        and args.user in (None, run.user)
        and args.status in (None, run.status)
    ]
    for test in args.where:
        if not (found := re.fullmatch(r"(.+?) *([<>]=?) *(-?\d*\.?\d+(?:e-?\d+)?)", test)):
            cause = f"{test!r} is not a metric, then <, <=, > or >=, and a number"
            raise InputError(cause, place="--where")
        name, holds, limit = _metric(found[1], runs), _COMPARISONS[found[2]], float(found[3])
        chosen = [run for run in chosen if holds(run.metrics.get(name, math.nan), limit)]
    if args.sort:
        name = _metric(args.sort, runs)
        sign = -1 if declaration(name).goal == "max" else 1
        scores = {run.run_id: sign * run.metrics.get(name, math.nan) for run in chosen}
        chosen.sort(key=lambda run: math.inf if math.isnan(n := scores[run.run_id]) else n)
    return chosen


def _metric(name: str, runs: Sequence[RunResult]) -> str:
    """`accuracy` stands for `validation/accuracy`."""
    known = {key for run in runs for key in run.metrics if not is_bound(key)}
    for full in (name, f"validation/{name}"):
        if full in known or not runs:
            return full
    raise InputError(f"no run has the metric {name!r}", hint=suggest(f"validation/{name}", known))


def _usual_metrics(runs: Sequence[RunResult]) -> list[str]:
    """Runs of other tasks than the newest get a column before any gets a second."""
    headlines = [headline_metrics(run.metrics) for run in runs]
    chosen: list[str] = []
    for names in headlines:
        chosen += names[:1] if set(names).isdisjoint(chosen) else []
    chosen += [name for names in headlines for name in names]
    return list(dict.fromkeys(chosen))[:_USUAL_METRICS]


def _print(runs: Sequence[RunResult], asked: Sequence[str]) -> None:
    metrics = list(dict.fromkeys([*asked, *_usual_metrics(runs)]))
    rows = [("run", "started", "user", "status", "name", *metrics)]
    for run in runs:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        name = run.name or ""
        name = name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 1]}…"
        scores = (number(run.metrics[key]) if key in run.metrics else "" for key in metrics)
        rows.append((str(run.run_id)[:8], started, run.user or "", run.status, name, *scores))
    print_table(rows if runs else [])


def _delete(finder: RunFinder, args: argparse.Namespace) -> None:
    """All are checked before any goes."""
    from plait.services.tracking.deleting import Deletion

    ids = dict.fromkeys(finder.run_id(name, exactly=True) for name in args.runs)
    mlflow, store, deletions = finder.mlflow(), store_at(args.store), []
    mlflow.mark_dead_runs(store)
    for run_id in ids:
        run = mlflow.run(run_id)
        if not args.any_user and (owner := mlflow.summary(run).user) not in (None, current_user()):
            hint = "to delete it anyway, add --any-user"
            raise InputError(f"run {run_id} is {owner}'s", hint=hint)
        deletions.append(Deletion(mlflow.client, store, run))
        deletions[-1].check()
    for deletion in deletions:
        freed, info = in_words(deletion.carry_out(dry_run=args.dry_run)), deletion.run.info
        said = f"deleting it would free {freed}" if args.dry_run else f"deleted, freeing {freed}"
        print_table([(info.run_id, info.run_name, said)])
