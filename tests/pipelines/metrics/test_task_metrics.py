"""The metrics of tags, several labels and numbers, against the libraries that define them."""

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from seqeval import metrics as seqeval

from plait.pipelines.metrics.metric import find_metric, stacked

TYPES = ("PER", "creative-work")


@pytest.mark.parametrize("prefixes", ["I", "BI", "BIES"])
@pytest.mark.parametrize("seed", range(5))
def test_entity_f1_is_seqevals_even_on_tags_in_no_valid_order(prefixes, seed):
    rng, metric = np.random.default_rng(seed), find_metric("entity_f1")
    names = ["O", *(f"{prefix}-{kind}" for kind in TYPES for prefix in prefixes)]
    true, noise = rng.integers(len(names), size=(2, 40, 9))
    told = np.where(rng.random(true.shape) < 0.3, noise, true)
    true[rng.random(true.shape) < 0.3] = -100  # The later tokens of words, and padding.
    batches = [metric.values(true[rows], told[rows], names) for rows in np.split(np.arange(40), 8)]
    values = stacked(batches, metric.padding)

    tags = [
        [[names[i] for i in row[own != -100]] for row, own in zip(ids, true, strict=True)]
        for ids in (true, told)
    ]
    report = seqeval.classification_report(*tags, output_dict=True)
    assert metric.statistic(values) == pytest.approx(seqeval.f1_score(*tags), abs=1e-12)
    assert metric.details(values, names) == pytest.approx(
        {name: report["micro avg"][name] for name in ("precision", "recall")}
        | {f"f1_class/{kind}": report[kind]["f1-score"] for kind in TYPES}
    )


def test_tags_with_no_prefix_are_scored_word_by_word():
    metric = find_metric("entity_f1")
    values = metric.values(np.array([[0, 0, 1, 1]]), np.array([[0, 0, 1, 0]]), ["NOUN", "VERB"])
    assert metric.statistic(values) == 0.75


def test_label_f1_is_scikit_learns():
    (true, told), metric = (
        np.random.default_rng(0).random((2, 50, 4)) < 0.3,
        find_metric("label_f1"),
    )
    values = metric.values(true, told)
    details = metric.details(values, "abcd")
    found = [metric.statistic(values), details["f1_micro"], details["f1_class/c"]]
    macro, micro, each = (sklearn.metrics.f1_score(true, told, average=a) for a in ("macro", "micro", None))  # fmt: skip
    assert found == pytest.approx([macro, micro, each[2]])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("rmse", sklearn.metrics.root_mean_squared_error),
        ("pearson", lambda a, b: scipy.stats.pearsonr(a, b).statistic),
        ("spearman", lambda a, b: scipy.stats.spearmanr(a, b).statistic),
    ],
)
def test_the_metrics_of_numbers_with_ties(name, oracle):
    rng, metric = np.random.default_rng(0), find_metric(name)
    target = rng.integers(6, size=80).astype(float)
    value = (target + rng.normal(size=80)).round(1)
    assert metric.statistic(metric.values(target, value)) == pytest.approx(oracle(target, value))
    constant = metric.statistic(metric.values(target, np.ones(80)))
    assert np.isnan(constant) == (name != "rmse")
