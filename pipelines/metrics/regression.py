"""The metrics of a predicted number."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.pipelines.metrics.metric import Metric, metric


class OfNumbers(Metric):
    """It keeps each example's target, and the model's output `value`."""

    reads = ("target", "value")

    def values(self, *read: Any) -> np.ndarray:
        return super().values(*(np.asarray(column, np.float64) for column in read))

    def describe(
        self, values: np.ndarray, row: Mapping[str, Any], class_names: Sequence[str]
    ) -> dict[str, Any]:
        return {"predicted": float(values[1])}


@metric("rmse")
class RootMeanSquaredError(OfNumbers):
    """In the target's own units."""

    goal = "min"

    def statistic(self, values: np.ndarray) -> float:
        return math.sqrt(np.mean((values[:, 0] - values[:, 1]) ** 2))


@metric("pearson")
class Pearson(OfNumbers):
    """The correlation of predictions and targets. It has no value if either is constant."""

    goal = "max"

    def statistic(self, values: np.ndarray) -> float:
        return float(np.corrcoef(values.T)[0, 1]) if np.ptp(values, axis=0).all() else math.nan


@metric("spearman")
class Spearman(Pearson):
    """The correlation of their ranks. Equal values share the mean of their ranks."""

    def statistic(self, values: np.ndarray) -> float:
        return super().statistic(np.stack([_ranks(column) for column in values.T], 1))


def _ranks(values: np.ndarray) -> np.ndarray:
    """As `scipy.stats.rankdata`, whose import takes longer than the whole bootstrap."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places])
