"""Losses, and the gradients of two of them as ops of their own."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from pydantic import PositiveFloat

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.activation import log_sigmoid
from plait.ops.catalogue.logarithms import log_probability, logits_of
from plait.ops.catalogue.probability import Probability, log_softmax, softmax
from plait.ops.sizes import show
from plait.ops.types import IGNORED, broadcast_shapes, is_float

Reduction = Literal["mean", "sum", "none"]
_F = "torch.nn.functional"


def _reduced(losses: Value, reduction: Reduction, count: Value | None = None) -> Value:
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


def _is_soft(logits: Value, target: Value) -> bool:
    T.expect_axes(logits, "logits", "..., C")
    soft = is_float(target.dtype)
    if target.shape != (logits.shape if soft else logits.shape[:-1]):
        raise InputError(f"target {target.type} does not fit logits {show(logits.shape)}")
    return soft


def _class_ids(logits: Value, target: Value, ignore_index: int) -> tuple[Value, Value]:
    """Which targets count, and ids that are safe to look up."""
    counted = ~T.equal(target, ignore_index)
    return counted, T.checked_index(T.where(counted, target, 0), logits.shape[-1], "target")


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
    soft = _is_soft(logits, target)
    log_p = log_softmax(logits)
    if soft:
        losses = -(target * T.where((target > 0) | T.is_finite(log_p), log_p, 0)).sum(-1)
    else:
        counted, ids = _class_ids(logits, target, ignore_index)
        losses = -T.take_along(log_p, ids[..., None])[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_p.mean(-1)
    if soft:
        return _reduced(losses, reduction)
    return _reduced(T.where(counted, losses, 0), reduction, counted.sum())


class Scored(NamedTuple):
    """Each row's loss, and its likeliest class."""

    losses: Value
    predictions: Value | None


_HEAD = "normal(2, 3, 4), normal(5, 4), np.array([[-100, 4, 0], [1, 2, 3]])"


@op(
    "train.loss.linear_cross_entropy",
    formula="cross_entropy(x @ weight.T + bias + low @ low_weight.T, target), for each row",
    refs=["arXiv:2410.10989"],
    example=[
        _HEAD,
        f"{_HEAD}, normal(5), normal(2, 3, 2), normal(5, 2), label_smoothing=0.1, predicts=False",
    ],
    numerics="low",
)
def linear_cross_entropy(
    x: Value,
    weight: Value,
    target: Value,
    bias: Value | None = None,
    low: Value | None = None,
    low_weight: Value | None = None,
    *,
    ignore_index: int = IGNORED,
    label_smoothing: Probability = 0.0,
    predicts: bool = True,
) -> Scored:
    """An output head and its loss, so that a kernel need never hold all the logits.

    `low` and `low_weight` are the two sides of a LoRA on the head. A model does not have to call
    this op: a linear layer with many classes and its cross-entropy are lowered to it.
    """
    T.expect_axes(x, "x", "..., D")
    T.expect_axes(weight, "weight", "C, D")
    if (low is None) != (low_weight is None):
        raise InputError("takes low and low_weight together, or neither")
    x = T.to_float(x)
    logits = x @ weight.to(x.dtype).swap()
    if bias is not None:
        T.expect_shape(bias, "bias", weight.shape[:1])
        logits = logits + bias.to(x.dtype)
    if low is not None and low_weight is not None:
        T.expect_shape(low, "low", (*x.shape[:-1], low_weight.shape[-1]))
        T.expect_shape(low_weight, "low_weight", (weight.shape[0], low.shape[-1]))
        logits = logits + low.to(x.dtype) @ low_weight.to(x.dtype).swap()
    losses = cross_entropy(
        logits, target, reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    return Scored(losses, T.argmax(logits) if predicts else None)


def _against(pred: Value, target: Value) -> Value:
    """The target in the prediction's shape. [B] against [B, 1] would silently compare all pairs."""
    if broadcast_shapes(pred.shape, target.shape) != pred.shape:
        raise InputError(f"target {show(target.shape)} does not fit pred {show(pred.shape)}")
    return T.broadcast(T.to_float(target), pred.shape)


@op("train.loss.mse", formula="(pred - target)^2", refs=[f"{_F}.mse_loss"], numerics="full")
def mse(pred: Value, target: Value, *, reduction: Reduction = "mean") -> Value:
    """Squared error."""
    return _reduced((pred - _against(pred, target)) ** 2, reduction)


@op("train.loss.mae", formula="abs(pred - target)", refs=[f"{_F}.l1_loss"], numerics="full")
def mae(pred: Value, target: Value, *, reduction: Reduction = "mean") -> Value:
    """Absolute error."""
    return _reduced(abs(pred - _against(pred, target)), reduction)


@op(
    "train.loss.huber",
    formula="e^2 / 2 if e <= delta, else delta * (e - delta / 2), for e = abs(pred - target)",
    refs=[f"{_F}.huber_loss"],
    numerics="full",
)
def huber(
    pred: Value, target: Value, *, reduction: Reduction = "mean", delta: PositiveFloat = 1.0
) -> Value:
    """Squared error near the target, and absolute error far from it."""
    error = abs(pred - _against(pred, target))
    near = T.clamp(error, high=delta)
    return _reduced(near * (error - near / 2), reduction)


def _floored_log(p: Value) -> Value:
    """As PyTorch's binary cross-entropy has it: never below -100, where its slope is 1e12."""
    low = p <= math.exp(-100)
    floor = 1e12 * (p - T.stop_gradient(p)) - 100
    return T.where(low, floor, T.log(T.where(low, 1, p)))


@op(
    "train.loss.binary_cross_entropy",
    formula="-target * log(pred) - (1 - target) * log(1 - pred)",
    refs=[f"{_F}.binary_cross_entropy"],
    example=[
        "uniform(0.1, 0.9, 3, 4), uniform(0.1, 0.9, 3, 4)",
        "normal(3, 4), integers(2, 3, 4), from_logits=True",
    ],
    numerics="full",
)
def binary_cross_entropy(
    pred: Value, target: Value, *, reduction: Reduction = "mean", from_logits: bool = False
) -> Value:
    """Negative log-likelihood of yes-or-no targets, from probabilities or from logits.

    The output of a sigmoid is scored from its logits. Any other probability of 0 costs 100.
    """
    target = _against(pred, target)
    T.check((target >= 0) & (target <= 1), "target must lie between 0 and 1")
    if (logits := pred if from_logits else logits_of(pred)) is not None:
        yes, no = log_sigmoid(logits), log_sigmoid(-logits)
    else:
        T.check((pred >= 0) & (pred <= 1), "pred must lie between 0 and 1; or set from_logits")
        yes, no = _floored_log(pred), _floored_log(1 - pred)
    return _reduced(-target * yes - (1 - target) * no, reduction)


@op(
    "train.loss.kl_divergence",
    formula="sum target * (log(target) - log(pred))",
    refs=["scipy.special.rel_entr"],
    example=[
        "probabilities(3, 4), probabilities(3, 4)",
        "np.log(probabilities(2, 3, 4)), probabilities(4), log_input=True, reduction='none'",
    ],
    numerics="full",
)
def kl_divergence(
    pred: Value, target: Value, *, reduction: Reduction = "mean", log_input: bool = False
) -> Value:
    """KL(target || pred) over the last axis. With `log_input`, pred holds log-probabilities.

    It is infinite where pred rules out what the target does not.
    """
    T.expect_axes(pred, "pred", "..., C")
    target = _against(pred, target)
    T.check(target >= 0, "target must hold probabilities")
    if not log_input:
        T.check(pred >= 0, "pred must hold probabilities; or set log_input")
    log_pred = pred if log_input else log_probability(pred)
    gap = T.where(target > 0, log_probability(target) - log_pred, 0)
    return _reduced((target * gap).sum(-1), reduction)


@op("train.grad.mse", formula="2 * (pred - target) / n", refs=[f"{_F}.mse_loss"], numerics="full")
def mse_gradient(pred: Value, target: Value, *, reduction: Reduction = "mean") -> Value:
    """The gradient of `train.loss.mse` for pred. For a mean n counts the elements; else it is 1."""
    gradient = 2 * (pred - _against(pred, target))
    return gradient / pred.type.size if reduction == "mean" else gradient


@op(
    "train.grad.cross_entropy",
    formula="(softmax(logits) - target) / n",
    refs=[f"{_F}.cross_entropy"],
    example=[
        "normal(3, 5), np.array([0, -100, 4]), label_smoothing=0.1",
        "normal(3, 5), probabilities(3, 5), reduction='sum'",
    ],
    numerics="full",
)
def cross_entropy_gradient(
    logits: Value,
    target: Value,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORED,
    label_smoothing: Probability = 0.0,
) -> Value:
    """The gradient of `train.loss.cross_entropy` for the logits. Ignored rows get 0."""
    counted = T.full(logits.shape[:-1], True)
    if not _is_soft(logits, target):
        counted, ids = _class_ids(logits, target, ignore_index)
        target = T.one_hot(ids, logits.shape[-1]).to(T.to_float(logits).dtype)
    even = 1 / T.constant(logits.shape[-1], target.dtype)
    target = (1 - label_smoothing) * target + label_smoothing * even
    gradient = T.where(counted[..., None], softmax(logits) * target.sum(-1, True) - target, 0)
    return gradient / T.maximum(counted.sum(), 1) if reduction == "mean" else gradient
