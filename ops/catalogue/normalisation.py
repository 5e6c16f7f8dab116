"""Normalisation layers."""

from __future__ import annotations

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from plait.errors import InputError
from plait.ops import ONES, ZEROS, Init, State, Value, couple_rows, op, parameter, training
from plait.ops import tensor as T
from plait.ops.catalogue.probability import Probability
from plait.ops.sizes import product
from plait.ops.value import Dims


def _moments(x: Value, dims: Dims) -> tuple[Value, Value]:
    mean = x.mean(dims, keepdim=True)
    return mean, ((x - mean) ** 2).mean(dims, keepdim=True)


def _standardised(x: Value, mean: Value, variance: Value, eps: float) -> Value:
    return (x - mean) / T.sqrt(variance + eps)


def _per_channel(y: Value, affine: bool, init: Init) -> Value:
    if not affine:
        return y
    weight, bias = parameter("weight", y.shape[1:2], init), parameter("bias", y.shape[1:2], ZEROS)
    return y * T.along(weight, y, 1, "weight") + T.along(bias, y, 1, "bias")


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
    y = _standardised(x, *_moments(x, -1), eps)
    if affine:
        y = y * parameter("weight", x.shape[-1:], init)
    return y + parameter("bias", x.shape[-1:], ZEROS) if affine and bias else y


@op(
    "math.rmsnorm",
    formula="x / sqrt(mean x^2 + eps) * weight",
    refs=["arXiv:1910.07467"],
    example=["normal(2, 3, 4)", "normal(3, 4), affine=False"],
    numerics="full",
)
def rmsnorm(
    x: Value, *, eps: NonNegativeFloat = 1e-6, affine: bool = True, init: Init = ONES
) -> Value:
    """Gives the last axis a root mean square of 1, then scales it."""
    y = x / T.sqrt((x**2).mean(-1, keepdim=True) + eps)
    return y * parameter("weight", x.shape[-1:], init) if affine else y


@op(
    "math.groupnorm",
    formula="(x - mean) / sqrt(variance + eps) * weight + bias, over each group of channels",
    refs=["arXiv:1803.08494"],
    example=["normal(2, 4, 3), groups=2", "normal(2, 2, 2, 3), groups=1, affine=False"],
    numerics="full",
)
def groupnorm(
    x: Value,
    *,
    groups: PositiveInt = 32,
    eps: NonNegativeFloat = 1e-5,
    affine: bool = True,
    init: Init = ONES,
) -> Value:
    """Standardises groups of channels within each sample of x [B, C, ...]."""
    T.expect_axes(x, "x", "B, C, ...")
    batch, channels, *rest = x.shape
    if channels % groups != 0:
        raise InputError(
            f"{channels} channels cannot be split into {groups} groups",
            hint="choose a number of groups that divides the channels",
        )
    grouped = x.reshape(batch, groups, channels // groups * product(rest))
    y = _standardised(grouped, *_moments(grouped, -1), eps)
    return _per_channel(y.reshape(*x.shape), affine, init)


@op(
    "math.instancenorm",
    formula="(x - mean) / sqrt(variance + eps) * weight + bias, over each channel of each sample",
    refs=["arXiv:1607.08022"],
    example="normal(2, 3, 4)",
    numerics="full",
)
def instancenorm(
    x: Value, *, eps: NonNegativeFloat = 1e-5, affine: bool = True, init: Init = ONES
) -> Value:
    """Standardises each channel within each sample of x [B, C, ...]."""
    T.expect_axes(x, "x", "B, C, ..., L")
    return groupnorm(x, groups=int(x.shape[1]), eps=eps, affine=affine, init=init)


@op(
    "math.batchnorm_eval",
    formula="(x - mean) / sqrt(var + eps) * weight + bias",
    refs=["arXiv:1502.03167"],
    example="normal(2, 3, 4), normal(3), uniform(0.5, 2, 3)",
    numerics="full",
)
def batchnorm_eval(
    x: Value,
    mean: Value,
    var: Value,
    *,
    eps: NonNegativeFloat = 1e-5,
    affine: bool = True,
    init: Init = ONES,
) -> Value:
    """Standardises each channel of x [B, C, ...] by given statistics [C]."""
    T.expect_axes(x, "x", "B, C, ...")
    y = _standardised(x, T.along(mean, x, 1, "mean"), T.along(var, x, 1, "var"), eps)
    return _per_channel(y, affine, init)


@op(
    "math.batchnorm",
    formula="(x - mean) / sqrt(variance + eps) * weight + bias, over all but the channel axis",
    refs=["arXiv:1502.03167"],
    example=["normal(4, 3, 2)", "normal(4, 3), affine=False"],
    numerics="full",
)
def batchnorm(
    x: Value,
    *,
    eps: PositiveFloat = 1e-5,
    momentum: Probability = 0.1,
    affine: bool = True,
    init: Init = ONES,
) -> Value:
    """Standardises each channel of x [B, C, ...] across the batch.

    Training uses the batch's statistics and moves `running_mean` and `running_var` towards them by
    `momentum`. Evaluation uses the running ones.
    """
    T.expect_axes(x, "x", "B, C, ...")
    running_mean = State("running_mean", x.shape[1:2], merge="mean")
    running = running_mean, State("running_var", x.shape[1:2], ONES, merge="mean")
    if not training():
        return batchnorm_eval(x, *(s.value for s in running), eps=eps, affine=affine, init=init)
    couple_rows()
    count = T.constant(x.shape[0] * product(x.shape[2:]))
    T.check(count > 1, "training needs more than one value for each channel; use a larger batch")
    mean, variance = _moments(x, [0, *range(2, x.ndim)])
    for state, seen in zip(running, (mean, variance * count / (count - 1)), strict=True):
        state.assign(state.value + momentum * (T.stop_gradient(seen).reshape(-1) - state.value))
    return _per_channel(_standardised(x, mean, variance, eps), affine, init)


@op(
    "image.normalize",
    formula="(x / white - mean) / std",
    refs=["torchvision.transforms.Normalize"],
    example="uniform(0, 255, 2, 3, 2, 2), mean=[0.4, 0.5, 0.6], std=[0.25]",
    numerics="full",
)
def normalize(
    x: Value,
    *,
    mean: tuple[float, ...],
    std: tuple[PositiveFloat, ...],
    white: PositiveFloat = 255,
) -> Value:
    """Standardises images [B, C, H, W] by fixed numbers: one for all channels, or one for each."""
    T.expect_axes(x, "x", "B, C, H, W")
    for name, numbers in (("mean", mean), ("std", std)):
        if len(numbers) not in (1, x.shape[1]):
            raise InputError(f"{name} has {len(numbers)} numbers, for {x.shape[1]} channel(s)")
    means, stds = (np.broadcast_to(each, int(x.shape[1]))[:, None, None] for each in (mean, std))
    return T.constant(1 / (white * stds)) * T.to_float(x) - T.constant(means / stds)


@op(
    "math.normalize",
    formula="x / max(norm(x), eps)",
    refs=["torch.nn.functional.normalize"],
    example="normal(2, 3, 4)",
    numerics="full",
)
def unit_length(x: Value, *, eps: PositiveFloat = 1e-12) -> Value:
    """Scales the last axis to a length of 1."""
    x = T.to_float(x)
    return x / T.sqrt(T.maximum((x * x).sum(-1, True), eps**2))
