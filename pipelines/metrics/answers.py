"""The metrics of a language model's answers, and of its preferences between two."""

from __future__ import annotations

from plait.pipelines.metrics.metric import Mean, metric


@metric("accuracy_norm")
class AccuracyNorm(Mean):
    """The share of rows whose right choice has the highest log-likelihood for each character."""

    goal, reads = "max", ("accuracy_norm.sum", "accuracy_norm.count")
    is_share, per_token = True, False


@metric("exact_match")
class ExactMatch(Mean):
    """The share of rows for which the model wrote the right answer."""

    goal, reads = "max", ("exact_match.sum", "exact_match.count")
    is_share, per_token = True, False


@metric("preference_accuracy")
class PreferenceAccuracy(Mean):
    """The share of pairs whose chosen reply has the higher reward."""

    goal, reads = "max", ("preference_accuracy.sum", "preference_accuracy.count")
    is_share, per_token = True, False


@metric("reward_margin")
class RewardMargin(Mean):
    """By how much the chosen reply's reward exceeds the rejected one's."""

    goal, reads = "max", ("reward_margin.sum", "reward_margin.count")
    per_token = False
