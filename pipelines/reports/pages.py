"""Fills the templates beside this file. A page escapes all that it is given, and has no script."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from plait.pipelines.reports.evidence import interval_of


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def with_interval(metric: str, metrics: Mapping[str, float]) -> str:
    """As in "0.81 (0.78 to 0.84)"."""
    value, bounds = figure(metrics[metric]), interval_of(metric, metrics)
    return f"{value} ({figure(bounds.low)} to {figure(bounds.high)})" if bounds else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    return environment
