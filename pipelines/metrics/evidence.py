"""A benchmark's score for each example: what intervals and comparisons are drawn from."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from plait.pipelines.files import write_tensors
from plait.pipelines.metrics import bootstrap
from plait.pipelines.metrics.bootstrap import Gap, Interval
from plait.pipelines.metrics.metric import Metric, OutputMean, all_metrics, stacked
from plait.pipelines.pages import figure

EVIDENCE_FILE = "examples.safetensors"
SCORED_ROWS = "scored_rows"
"""A benchmark's fact. It is fewer than the split has, if the model was trained on some of them."""
_INTERVAL = "interval"
_OF_FORMAT_1 = ("loss", "accuracy", "f1", "perplexity", "bits_per_byte")


@dataclass(frozen=True)
class Evidence:
    """Each metric's values, a row an example, and what they are values of."""

    split: str
    rows: Mapping[str, np.ndarray]
    origins: Mapping[str, tuple[str, float | None]]
    """For each of `rows`, the id of its declaration ("" for an `OutputMean`) and its result."""
    examples: str
    """A digest that two benchmarks share if their rows stand for the same examples."""
    tokenizer: str = ""
    """The tokenizer's digest, if the counts are of its tokens."""

    def metric(self, name: str) -> Metric | None:
        """None unless its declaration is imported, and still gives the result that it gave."""
        id, result = self.origins[name]
        if id not in all_metrics():
            return None if id else OutputMean(name)
        metric = all_metrics()[id]()
        same = result is None or math.isclose(metric.statistic(self.rows[name]), result)
        return metric if same else None

    def intervals(self) -> dict[str, float]:
        """As metrics. `interval_of` reads them back."""
        found: dict[str, float] = {}
        for name, rows in self.rows.items():
            metric = self.metric(name)
            if metric and metric.has_interval and len(rows) > 1:
                low, high = bootstrap.interval(metric.statistic, rows)
                if metric.is_share and low == high and low in (0, 1):
                    low, high = bootstrap.unanimous(low, int(np.count_nonzero(rows[:, 1])))
                if math.isfinite(low + high) and low < high:
                    found |= {_bound(name, "low"): low, _bound(name, "high"): high}
        return found

    def gaps_to(self, other: Evidence) -> dict[str, Gap | None]:
        """For each metric of both that compares, which a token of two tokenizers does not.

        It is None where no declaration at hand accounts for both results.
        """
        test = bootstrap.paired_gap if self.examples == other.examples else bootstrap.unpaired_gap
        gaps: dict[str, Gap | None] = {}
        for name in sorted(self.rows.keys() & other.rows.keys()):
            ours, theirs, metric = self.rows[name], other.rows[name], self.metric(name)
            if min(len(ours), len(theirs)) < 2:
                continue
            if not metric or type(metric) is not type(other.metric(name)):
                gaps[name] = None
            elif self.tokenizer != other.tokenizer and metric.per_token:
                continue
            elif metric.padding is None and ours.shape[1:] != theirs.shape[1:]:
                gaps[name] = None
            else:
                both = stacked([ours, theirs], metric.padding)
                gaps[name] = test(metric.statistic, both[: len(ours)], both[len(ours) :])
        return gaps

    def save(self, path: Path) -> None:
        facts = {"split": self.split, "examples": self.examples, "tokenizer": self.tokenizer}
        tensors = {name: np.array(rows, order="C") for name, rows in self.rows.items()}
        write_tensors(path, tensors, {**facts, "origins": json.dumps(self.origins)})

    @staticmethod
    def open(path: Path) -> Evidence:
        with safe_open(path, "np") as file:
            names, facts = file.keys(), file.metadata()
            rows = {name: file.get_tensor(name) for name in names}
        origins = {name: (name if name in _OF_FORMAT_1 else "", None) for name in names}
        origins |= json.loads(facts.pop("origins", "{}"))
        return Evidence(rows=rows, origins=origins, **facts)


def interval_of(metric: str, metrics: Mapping[str, float]) -> Interval | None:
    low, high = (metrics.get(_bound(metric, end)) for end in ("low", "high"))
    return None if low is None or high is None else Interval(low, high)


def _bound(metric: str, end: str) -> str:
    *before, name = metric.split("/")
    return "/".join([*before, _INTERVAL, f"{name}_{end}"])


def is_bound(metric: str) -> bool:
    return metric.split("/")[-2:-1] == [_INTERVAL]


def with_interval(metric: str, metrics: Mapping[str, float]) -> str:
    """As in "0.81 (0.78 to 0.84)"."""
    value, bounds = figure(metrics[metric]), interval_of(metric, metrics)
    return f"{value} ({figure(bounds.low)} to {figure(bounds.high)})" if bounds else value
