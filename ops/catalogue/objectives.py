"""What training and evaluation read from a model: sums and counts for each row of a batch.

They are added up over micro-batches, workers and the whole split, and divided once.
"""

from __future__ import annotations

from typing import NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat

from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.activation import log_sigmoid
from plait.ops.catalogue.losses import binary_cross_entropy, cross_entropy
from plait.ops.catalogue.probability import Probability
from plait.ops.tracing import training
from plait.ops.types import IGNORED


class Tally(NamedTuple):
    """A mean as its sum and count, so that batches can be added up."""

    sum: Value
    count: Value  # type: ignore[assignment]


class ClassObjective(NamedTuple):
    """What an objective over classes gives."""

    loss: Tally
    accuracy: Tally
    predictions: Value
    targets: Value
    """`IGNORED` where nothing is scored."""


@op(
    "objective.mean",
    formula="for each row: sum(values where mask), sum(mask)",
    refs=["arXiv:1706.02677"],
    example=["normal(3, 4)", "normal(3, 4), integers(2, 3, 4) > 0"],
    numerics="full",
)
def mean(values: Value, mask: Value | None = None) -> Tally:
    """Makes a loss or a metric of values [B, ...]: their mean wherever the mask is true."""
    T.expect_axes(values, "values", "B, ...")
    values = T.to_float(values)
    within_row = range(1, values.ndim)
    counted = T.broadcast(T.constant(True) if mask is None else mask.to("bool"), values.shape)
    return Tally(T.where(counted, values, 0).sum(within_row), counted.sum(within_row))


@op(
    "objective.penalty",
    formula="in training, (total + weight * value * count, count)",
    refs=["arXiv:2101.03961"],
    example="normal(3), integers(5, 3), normal(3), weight=0.1",
    numerics="full",
)
def penalty(total: Value, count: Value, value: Value, *, weight: NonNegativeFloat = 1.0) -> Tally:
    """Adds `weight * value` to a mean loss in training. Evaluation reports the loss alone."""
    return Tally(total + weight * value * count if training() else total, count)


def _scores(logits: Value, targets: Value, label_smoothing: float) -> ClassObjective:
    smoothing = label_smoothing if training() else 0.0
    losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    scored = ~T.equal(targets, IGNORED)
    predictions = T.argmax(logits)
    correct = T.equal(predictions, targets)
    return ClassObjective(mean(losses, scored), mean(correct, scored), predictions, targets)


@op(
    "objective.language_model",
    formula="mean over scored tokens of -log softmax(logits)[target]",
    refs=["arXiv:1706.03762"],
    example="normal(2, 3, 5), np.array([[0, 4, -100], [1, 2, 3]])",
)
def language_model(
    logits: Value, targets: Value, *, label_smoothing: Probability = 0.0
) -> ClassObjective:
    """Scores logits [B, L, V] against target ids [B, L]. Smoothing applies in training only."""
    T.expect_axes(logits, "logits", "B, L, V")
    return _scores(logits, targets, label_smoothing)


@op(
    "objective.classification",
    formula="mean over rows of -log softmax(logits)[label]",
    refs=["torch.nn.functional.cross_entropy"],
    example="normal(4, 3), integers(3, 4)",
)
def classification(
    logits: Value, label: Value, *, label_smoothing: Probability = 0.0
) -> ClassObjective:
    """Scores logits [B, C] against class ids [B]. Smoothing applies in training only."""
    T.expect_axes(logits, "logits", "B, C")
    return _scores(logits, label, label_smoothing)


class LabelObjective(NamedTuple):
    """What an objective over several labels for each row gives."""

    loss: Tally
    accuracy: Tally
    """Of rows whose labels are all right."""
    predictions: Value


@op(
    "objective.multi_label",
    formula="mean over rows and classes of -log sigmoid(logits if flags else -logits)",
    refs=["torch.nn.functional.binary_cross_entropy_with_logits"],
    example="normal(4, 3), integers(2, 4, 3) > 0",
)
def multi_label(logits: Value, flags: Value) -> LabelObjective:
    """Scores logits [B, C] against flags [B, C], which are true for the labels that a row has."""
    T.expect_axes(logits, "logits", "B, C")
    T.expect_shape(flags, "flags", logits.shape)
    losses = binary_cross_entropy(logits, flags, reduction="none", from_logits=True)
    predictions = logits > 0
    right = T.equal(predictions, flags.to("bool")).all(-1)
    return LabelObjective(mean(losses.mean(-1)), mean(right), predictions)


class PreferenceObjective(NamedTuple):
    """What an objective over pairs of replies gives."""

    loss: Tally
    preference_accuracy: Tally
    reward_margin: Tally
    chosen_reward: Tally
    rejected_reward: Tally


@op(
    "objective.dpo",
    formula="mean of -log sigmoid(r[chosen] - r[rejected]), for r = beta * (log p - reference)",
    refs=["arXiv:2305.18290"],
    example="normal(4, 2, 5), np.array([[-100, 4], [1, 2], [0, -100], [3, 3]]), normal(2, 2)",
)
def dpo(
    logits: Value, targets: Value, reference: Value, *, beta: PositiveFloat = 0.1
) -> PreferenceObjective:
    """Direct preference optimization, of logits [2B, L, V] against target ids [2B, L].

    Each chosen reply's row is followed by the rejected one's. `reference` [B, 2] is the reference
    model's log-likelihood of each, summed over its targets.
    """
    T.expect_axes(logits, "logits", "2B, L, V")
    T.expect_shape(reference, "reference", (logits.shape[0] // 2, 2))
    log_p = -cross_entropy(logits, targets, reduction="none").sum(-1)
    rewards = beta * (log_p.reshape(*reference.shape) - reference)
    chosen, rejected = rewards[:, 0], rewards[:, 1]
    margin = chosen - rejected
    values = -log_sigmoid(margin), margin > 0, margin, chosen, rejected
    return PreferenceObjective(*map(mean, values))
