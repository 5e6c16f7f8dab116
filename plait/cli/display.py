"""Prints a run's summary, and tables."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Sequence

from plait.pipelines.metrics.evidence import interval_of, is_bound
from plait.pipelines.metrics.metric import all_metrics
from plait.pipelines.scheduling.trial import Trial
from plait.terminal import printable

_MOST_DETAILS = 12
_RUNS_LISTED = 3


def print_summary(trial: Trial) -> None:
    result = trial.result
    print(f"\n{trial.plan.name}: {result.status}")
    metrics = {k: v for k, v in result.to_json()["metrics"].items() if not is_bound(k)}
    groups = Counter(map(_group_of, metrics))
    metrics = {k: v for k, v in metrics.items() if groups[_group_of(k)] <= _MOST_DETAILS}
    width = max(map(len, metrics), default=0)
    for name, value in metrics.items():
        bounds = interval_of(name, result.metrics)
        noise = f"  (95%: {number(bounds.low)} to {number(bounds.high)})" if bounds else ""
        print(f"  {printable(name):<{width}}  {number(value)}{noise}")
    for group, count in groups.items():
        if count > _MOST_DETAILS:
            print(f"  {printable(group)}/...: {count:,} values, in result.json")
    print(f"\nrun id   {result.run_id}\nresult   {trial.output}/result.json")
    for name, record in trial.records.items():
        for page in record.attachments if result.steps[name].path else ():
            if page.endswith((".html", ".txt", ".json.gz")):
                kind = "trace" if page.endswith(".gz") else "page"
                print(printable(f"{kind:<9}{result.steps[name].path}/{page}"))
    print(f"open it  {result.url or f'plait ui {result.run_id}'}")


def _group_of(metric: str) -> str:
    """`validation/f1_class` for each class's F1. Other metrics are groups of one."""
    for found in re.finditer(r"/([^/]+)(?=/)", metric):
        if any(found[1] in each.detail_names for each in all_metrics().values()):
            return metric[: found.end()]
    return metric


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    for line in aligned(rows).split("\n") if rows else ():
        print(indent + line)


def aligned(rows: Sequence[Sequence[str]], numbers: int = 0) -> str:
    """A table. Its last `numbers` columns are set flush right."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust] * (len(widths) - numbers) + [str.rjust] * numbers
    lines = (zip(pads, row, widths, strict=True) for row in cells)
    return "\n".join("  ".join(pad(cell, n) for pad, cell, n in line).rstrip() for line in lines)


def few_runs(run_ids: Sequence[str]) -> str:
    """As in `2ff5e1b4,91c0aa3e,07d1c2f5 +4`."""
    listed, rest = run_ids[:_RUNS_LISTED], run_ids[_RUNS_LISTED:]
    return ",".join(run[:8] for run in listed) + (f" +{len(rest)}" if rest else "")


def number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 10_000 else f"{value:.5g}"


def say_which_run(reference: str, run_id: str) -> None:
    if reference != run_id:
        print(printable(f"{reference} is run {run_id}"), file=sys.stderr)
