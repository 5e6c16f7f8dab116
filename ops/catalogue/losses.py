"""Losses."""

from __future__ import annotations

from typing import Literal

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.probability import Probability, log_softmax
from plait.ops.sizes import show
from plait.ops.types import is_float

Reduction = Literal["mean", "sum", "none"]
IGNORED = -100


def _reduced(losses: Value, reduction: Reduction, count: Value | None = None) -> Value:
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


@op(
    "train.loss.cross_entropy",
    formula="-sum target * log_softmax(logits)",
    refs=["torch.nn.functional.cross_entropy"],
    example=[
        "normal(2, 3, 5), np.array([[0, 4, -100], [1, 2, 3]]), reduction='none'",
        "normal(4, 5), integers(5, 4), label_smoothing=0.1",
        "normal(4, 5), probabilities(4, 5)",
    ],
    numerics="full",
)
def cross_entropy(
    logits: Value,
    target: Value,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORED,
    label_smoothing: Probability = 0.0,
) -> Value:
    """Negative log-likelihood of class ids or probabilities, with classes on the last axis."""
    soft = is_float(target.dtype)
    if target.shape != (logits.shape if soft else logits.shape[:-1]):
        raise InputError(f"target {target.type} does not fit logits {show(logits.shape)}")
    log_p = log_softmax(logits)
    if soft:
        losses = -(target * T.where((target > 0) | T.is_finite(log_p), log_p, 0)).sum(-1)
    else:
        counted = ~T.equal(target, ignore_index)
        ids = T.checked_index(T.where(counted, target, 0), logits.shape[-1], "target")
        losses = -T.take_along(log_p, ids[..., None])[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_p.mean(-1)
    if soft:
        return _reduced(losses, reduction)
    return _reduced(T.where(counted, losses, 0), reduction, counted.sum())
