"""How much a metric owes to the examples that happened to be in the benchmark.

A statistic takes a row an example. Whole examples are resampled, since the tokens of one window
are not independent. Every draw is seeded, so the same scores always give the same answer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
_FOR_AN_INTERVAL, _FOR_A_TEST = 1000, 4000

Statistic = Callable[[np.ndarray], float]


class Interval(NamedTuple):
    """The bounds that hold `LEVEL` of the resampled values."""

    low: float
    high: float


@dataclass(frozen=True)
class Gap:
    """The second run's value less the first's."""

    size: float
    interval: Interval
    p: float
    """Two-sided: how often chance alone would give a gap as wide."""

    @property
    def exceeds_noise(self) -> bool:
        return self.p < 1 - LEVEL


def interval(statistic: Statistic, rows: np.ndarray, seed: int = 0) -> Interval:
    """The percentile bootstrap (Efron and Tibshirani, 1993, chapter 13)."""
    draw = np.random.default_rng(seed)
    return _middle([statistic(_resampled(rows, draw)) for _ in range(_FOR_AN_INTERVAL)])


def unanimous(share: float, examples: int) -> Interval:
    """For a share of 0 or 1, which no resample varies: Clopper and Pearson's exact interval."""
    bound = ((1 - LEVEL) / 2) ** (1 / examples)
    return Interval(bound, 1.0) if share else Interval(0.0, 1 - bound)


def paired_gap(statistic: Statistic, first: np.ndarray, second: np.ndarray, seed: int = 0) -> Gap:
    """For two runs' scores of the same examples, in the same order.

    The p-value comes from swapping the runs' scores example by example. Unlike a bootstrap's, it
    holds even when they disagree on only a handful.
    """
    draw, both = np.random.default_rng(seed), np.stack([first, second], 1)

    def gap(pairs: np.ndarray) -> float:
        return statistic(pairs[:, 1]) - statistic(pairs[:, 0])

    size = gap(both)
    bounds = _middle([gap(_resampled(both, draw)) for _ in range(_FOR_A_TEST)])
    one_an_example = (len(both), *[1] * first.ndim)
    swaps = (draw.random(one_an_example) < 0.5 for _ in range(_FOR_A_TEST))
    by_chance = np.abs([gap(np.where(swap, both[:, ::-1], both)) for swap in swaps])
    # A tie is as wide, even where rounding has it a hair narrower.
    narrower = int((by_chance < abs(size) * (1 - 1e-9)).sum())
    return Gap(size, bounds, (_FOR_A_TEST - narrower + 1) / (_FOR_A_TEST + 1))


def unpaired_gap(statistic: Statistic, first: np.ndarray, second: np.ndarray, seed: int = 0) -> Gap:
    """For scores whose examples do not line up. Each run's are resampled by themselves."""
    draw = np.random.default_rng(seed)
    gaps = [
        statistic(_resampled(second, draw)) - statistic(_resampled(first, draw))
        for _ in range(_FOR_A_TEST)
    ]
    rarer = _FOR_A_TEST - max(sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps))
    p = min(1.0, 2 * (rarer + 1) / (_FOR_A_TEST + 1))
    return Gap(statistic(second) - statistic(first), _middle(gaps), p)


def _resampled(rows: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    return rows.take(draw.integers(len(rows), size=len(rows)), axis=0)


def _middle(values: list[float]) -> Interval:
    """A resample in which nothing counted has no value, and is left out."""
    low, high = np.nanquantile(values, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Interval(float(low), float(high))
