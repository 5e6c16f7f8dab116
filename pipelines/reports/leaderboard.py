"""The files that a sweep ends with: its table as CSV, its curves as SVG, and a page with both."""

from __future__ import annotations

import re

from plait.pipelines.pages import render
from plait.pipelines.reports.curves import MOST_CURVES, charts
from plait.pipelines.reports.table import Table
from plait.pipelines.scheduling.sweep import Sweep


def leaderboard_files(sweep: Sweep, title: str) -> dict[str, str]:
    """By name. A sweep that was killed has only seconds left, and so gets no curves."""
    table, drawn = Table.of(sweep), [] if sweep.status == "killed" else list(charts(sweep))
    page = render("leaderboard.html", title=title, table=table, charts=drawn, most=MOST_CURVES)
    files = {"leaderboard.csv": table.to_csv(), "leaderboard.html": page}
    for chart in drawn:
        name = re.sub(r"\W+", "-", f"{chart.metric[-80:]} by {chart.against}".lower(), flags=re.A)
        files[f"curves/{name}.svg"] = chart.svg
    return files
