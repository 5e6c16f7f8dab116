"""The table that ends a sweep, and where its files are."""

from __future__ import annotations

from plait.cli.display import print_table
from plait.pipelines.reports.table import Table
from plait.pipelines.scheduling.sweep import Sweep
from plait.terminal import printable

_KINDS = {".csv": "table", ".html": "page", ".svg": "curves"}


def print_leaderboard(sweep: Sweep) -> None:
    table = Table.of(sweep)
    print(f"\n{sweep.plan.name}: {sweep.status}")
    print_table(table.texts(), indent="  ")
    for line in table.caption:
        print(f"  {printable(line)}")
    print()
    if sweep.asked:
        print(f"updates  {sweep.computed:,} computed of {sweep.asked:,} asked for")
    print(f"run id   {sweep.run_id}\nresult   {sweep.output / 'result.json'}")
    for path in sweep.files:
        print(f"{_KINDS[path.suffix]:<8} {path}")
    print(f"open it  {sweep.url or f'plait ui {sweep.run_id}'}")
