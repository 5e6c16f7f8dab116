"""Local learning: a linear layer's weights follow its own inputs and outputs, with no gradient."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveFloat

from plait.errors import InputError
from plait.ops import State, Value
from plait.ops import tensor as T
from plait.ops.catalogue import optimizers
from plait.ops.catalogue.optimizers import Rate
from plait.ops.catalogue.probability import Probability
from plait.ops.sizes import show


class Activity(NamedTuple):
    """All that the rules need to know of a batch, as sums, so that micro-batches can be added."""

    rows: Value
    yx: Value
    yy: Value
    yyx: Value | None
    """For BCM alone."""


def activity(x: Value, y: Value, rule: str) -> Activity:
    """From inputs [B, in] and outputs [B, out]."""
    yyx = (y * y).swap() @ x if rule == "bcm" else None
    return Activity(T.constant(x.shape[0], x.dtype), y.swap() @ x, (y * y).sum(0), yyx)


def learn(
    w: Value,
    seen: Activity,
    *,
    rule: str,
    lr: Rate,
    decay: float,
    max_norm: float | None,
    tau: float,
) -> Value:
    change = seen.yx
    if rule == "oja":
        change = seen.yx - seen.yy[:, None] * w
    elif seen.yyx is not None:
        threshold = State("threshold", w.shape[:1])
        change = seen.yyx - threshold.value[:, None] * seen.yx
        threshold.assign(threshold.value + (seen.yy / seen.rows - threshold.value) / tau)
    w = (1 - decay) * w + lr * change / seen.rows
    if max_norm is None:
        return w
    return w * (max_norm / T.maximum(T.sqrt((w * w).sum(1, keepdim=True)), max_norm))


@optimizers.rule(
    "hebbian",
    formula="w <- (1 - decay) * w + lr * mean(y x), or y (x - y w) for oja, "
    "or y (y - threshold) x for bcm",
    refs=["doi:10.1007/BF00275687"],
    example=[
        "normal(2, 3), normal(4, 3), normal(4, 2), rule='oja', max_norm=1",
        "normal(2, 3), normal(4, 3), normal(4, 2), rule='bcm', decay=0.1",
    ],
)
def hebbian(
    w: Value,
    x: Value,
    y: Value,
    *,
    rule: Literal["hebb", "oja", "bcm"] = "hebb",
    lr: Rate = 1e-3,
    decay: Probability = 0.0,
    max_norm: PositiveFloat | None = None,
    tau: Annotated[float, Field(ge=1)] = 100.0,
) -> Value:
    """Moves w [out, in] by input activity x [B, in] and output activity y [B, out].

    Rows longer than `max_norm` shrink to it. BCM's threshold follows the mean of y^2 over about
    `tau` updates.
    """
    T.expect_axes(w, "w", "out, in")
    if x.ndim != 2 or (x.shape[1], y.shape) != (w.shape[1], (x.shape[0], w.shape[0])):
        raise InputError(f"x {show(x.shape)} and y {show(y.shape)} do not fit w {show(w.shape)}")
    seen = activity(x, y, rule)
    return learn(w, seen, rule=rule, lr=lr, decay=decay, max_norm=max_norm, tau=tau)
