"""Normalisation layers."""

from __future__ import annotations

from pydantic import NonNegativeFloat

from plait.ops import ONES, ZEROS, Init, Value, op, parameter
from plait.ops import tensor as T


@op(
    "math.layernorm",
    formula="(x - mean) / sqrt(variance + eps) * weight + bias",
    refs=["arXiv:1607.06450"],
    example=["normal(3, 4)", "normal(2, 3, 4), bias=False"],
    numerics="full",
)
def layernorm(
    x: Value,
    *,
    eps: NonNegativeFloat = 1e-5,
    affine: bool = True,
    bias: bool = True,
    init: Init = ONES,
) -> Value:
    """Gives the last axis mean 0 and variance 1, then scales and shifts it."""
    centred = x - x.mean(-1, keepdim=True)
    y = centred / T.sqrt((centred**2).mean(-1, keepdim=True) + eps)
    if affine:
        y = y * parameter("weight", x.shape[-1:], init)
    return y + parameter("bias", x.shape[-1:], ZEROS) if affine and bias else y
