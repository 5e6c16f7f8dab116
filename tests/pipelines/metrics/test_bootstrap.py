"""Intervals and tests, against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from plait.pipelines.metrics import bootstrap
from plait.pipelines.metrics.evidence import Evidence
from plait.pipelines.metrics.metric import find_metric

ratio, perplexity, macro_f1 = (find_metric(id).statistic for id in ("accuracy", "perplexity", "f1"))


def windows(seed, size=80):
    draw = np.random.default_rng(seed)
    counts = draw.integers(1, 30, size)
    return np.stack([counts * draw.gamma(8, 0.25, size), counts], 1)


def hits(values):
    return np.stack([values, np.ones(len(values))], 1)


@pytest.mark.parametrize(
    ("statistic", "oracle"),
    [
        (ratio, lambda sums, counts: sums.sum() / counts.sum()),
        (perplexity, lambda sums, counts: np.exp(sums.sum() / counts.sum())),
    ],
)
def test_an_interval_is_scipys_for_the_same_draws(statistic, oracle):
    rows = windows(0)
    expected = stats.bootstrap(
        rows.T, oracle, paired=True, n_resamples=1000, method="percentile", rng=3
    ).confidence_interval
    assert bootstrap.interval(statistic, rows, seed=3) == pytest.approx(tuple(expected), rel=1e-12)


def test_macro_f1_is_scikit_learns_on_every_resample():
    draw = np.random.default_rng(1)
    rows = draw.choice([0, 1, 2, 5], (30, 2), p=[0.5, 0.4, 0.05, 0.05])
    for _ in range(30):  # The rare classes drop out of some.
        part = rows[draw.integers(30, size=30)]
        assert macro_f1(part) == pytest.approx(f1_score(*part.T, average="macro"))


@pytest.mark.parametrize(("lost", "won"), [(0, 4), (0, 7), (5, 12), (20, 9), (0, 0)])
def test_the_paired_test_of_accuracy_is_mcnemars(lost, won):
    first = hits(np.repeat([1, 0, 1, 0], [lost, won, 50, 20]))
    second = hits(np.repeat([0, 1, 1, 0], [lost, won, 50, 20]))
    gap = bootstrap.paired_gap(ratio, first, second)
    exact = stats.binomtest(won, lost + won).pvalue if won else 1.0
    assert gap.size == pytest.approx((won - lost) / len(first))
    # Four standard errors of 4,000 draws, and the one that the observed gap adds.
    assert gap.p == pytest.approx(exact, abs=4 * (exact * (1 - exact) / 4000) ** 0.5 + 1 / 4000)
    assert gap.exceeds_noise == (exact < 0.05)


def test_pairing_finds_a_small_steady_gain_that_separate_resampling_cannot():
    first = windows(2)
    second = first * np.stack([np.random.default_rng(3).normal(0.99, 0.01, 80), np.ones(80)], 1)

    def gap(a, b):
        a, b = first[a.astype(int)], second[b.astype(int)]
        return b[:, 0].sum() / b[:, 1].sum() - a[:, 0].sum() / a[:, 1].sum()

    for test, paired in ((bootstrap.paired_gap, True), (bootstrap.unpaired_gap, False)):
        found = test(ratio, first, second)
        expected = stats.bootstrap(
            [np.arange(80)] * 2, gap, paired=paired, n_resamples=4000, method="percentile", rng=9
        )
        # Each end of an interval from 4,000 draws is uncertain by 0.042 standard errors.
        slack = 4 * 2**0.5 * 0.042 * expected.standard_error
        assert found.interval == pytest.approx(tuple(expected.confidence_interval), abs=slack)
        assert found.exceeds_noise == paired


@pytest.mark.parametrize("right", [0, 20])
def test_an_accuracy_that_no_resample_varies_has_the_exact_interval(right):
    rows = {"accuracy": hits(np.full(20, right / 20)), "perplexity": hits(np.ones(20))}
    found = Evidence("test", rows, {name: (name, None) for name in rows}, "").intervals()
    assert list(found) == ["interval/accuracy_low", "interval/accuracy_high"]
    assert list(found.values()) == pytest.approx(stats.binomtest(right, 20).proportion_ci())
