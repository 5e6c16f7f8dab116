"""Update rules. Each takes a weight and its gradient, keeps its state, and gives the new weight."""

from __future__ import annotations

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat

from plait.ops import State, Value, op
from plait.ops import tensor as T

Rate = NonNegativeFloat | Value
"""In training, the schedule's current rate is fed in as a tensor."""
Decay = Annotated[float, Field(ge=0, lt=1)]


def _count_step(w: Value) -> Value:
    step = State("step", (), dtype="int64")
    return step.assign(step.value + 1).to(w.dtype)


def _average(name: str, x: Value, decay: float) -> Value:
    average = State(name, x.shape)
    return average.assign(decay * average.value + (1 - decay) * x)


def _warmth(decay: float, step: Value) -> Value | float:
    """1 - decay ** step, without the cancellation that float32 would suffer."""
    return -T.expm1(step * math.log(decay)) if decay else 1.0


def _adam_direction(w: Value, g: Value, beta1: float, beta2: float, eps: float) -> Value:
    step = _count_step(w)
    mean = _average("exp_avg", g, beta1) / _warmth(beta1, step)
    square = _average("exp_avg_sq", g * g, beta2) / _warmth(beta2, step)
    return mean / (T.sqrt(square) + eps)


@op(
    "train.optimizer.adamw",
    formula="w <- (1 - lr * weight_decay) * w - lr * m_hat / (sqrt(v_hat) + eps)",
    refs=["arXiv:1711.05101"],
    kind="optimizer",
    differentiable=False,
)
def adamw(
    w: Value,
    g: Value,
    *,
    lr: Rate = 1e-3,
    beta1: Decay = 0.9,
    beta2: Decay = 0.999,
    eps: NonNegativeFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.01,
) -> Value:
    """Adam with weight decay that is applied to the weight, not added to the gradient."""
    return w * (1 - lr * weight_decay) - lr * _adam_direction(w, g, beta1, beta2, eps)
