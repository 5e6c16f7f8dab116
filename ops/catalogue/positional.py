"""Ways to tell a model where each token stands."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from plait.errors import InputError
from plait.ops import Init, Size, Value, op, parameter
from plait.ops import tensor as T
from plait.ops.catalogue.masking import distances
from plait.ops.schema import Config
from plait.ops.sizes import show

Layout = Literal["interleaved", "half"]
"""Whether pair m is the elements (2m, 2m + 1), or (m, m + D/2)."""


def _frequencies(width: Size, base: float) -> NDArray[Any]:
    if width % 2 != 0:
        raise InputError(f"a width of {width} cannot be split into pairs", hint="make it even")
    return base ** (-np.arange(0, int(width), 2) / int(width))


def _paired(first: Value, second: Value, layout: Layout) -> Value:
    if layout == "half":
        return T.concat([first, second])
    return T.stack([first, second], -1).reshape(*first.shape[:-1], 2 * first.shape[-1])


def _waves(positions: Value, frequencies: NDArray[Any]) -> tuple[Value, Value]:
    angles = T.to_float(positions)[..., None] * T.constant(frequencies)
    return T.cos(angles), T.sin(angles)


@op(
    "positional.learned",
    formula="x + weight[positions]",
    refs=["arXiv:1705.03122"],
    example="normal(2, 3, 4), context=5",
)
def learned(
    x: Value, positions: Value | None = None, *, context: PositiveInt, init: Init | None = None
) -> Value:
    """Adds a learned vector for each position to x [..., L, D]. Positions default to 0, 1, ..."""
    T.expect_axes(x, "x", "..., L, D")
    table = parameter("weight", (context, x.shape[-1]), init or Init(std=0.02))
    positions = T.arange(x.shape[-2]) if positions is None else positions
    return x + T.take(table, T.checked_index(positions, context, "positions"))


@op(
    "positional.after_padding",
    formula="padding_id + cumsum(ids != padding_id), and padding_id itself where ids is that",
    refs=["arXiv:1907.11692"],
    example="integers(3, 2, 5), padding_id=1",
    differentiable=False,
)
def after_padding(ids: Value, *, padding_id: NonNegativeInt) -> Value:
    """RoBERTa's positions for ids [B, L]. They start after the pad token's id, and skip padding."""
    T.expect_axes(ids, "ids", "B, L")
    real = ~T.equal(ids, padding_id)
    return T.where(real, T.cumsum(real), 0) + padding_id


@op(
    "positional.sinusoidal",
    formula="x + (sin, cos)(position * base^(-2m/D))",
    refs=["arXiv:1706.03762"],
    example=["normal(2, 3, 4)", "normal(2, 3, 4), integers(9, 2, 3), layout='half'"],
)
def sinusoidal(
    x: Value,
    positions: Value | None = None,
    *,
    base: PositiveFloat = 10_000.0,
    layout: Layout = "interleaved",
) -> Value:
    """Adds fixed waves to x [..., L, D]. Positions default to 0, 1, ..."""
    T.expect_axes(x, "x", "..., L, D")
    positions = T.arange(x.shape[-2]) if positions is None else positions
    cos, sin = _waves(positions, _frequencies(x.shape[-1], base))
    return x + T.broadcast(_paired(sin, cos, layout), x.shape)


@op(
    "embedding.timestep",
    formula="concat(cos(t * f), sin(t * f)), with f[m] = base^(-2m/d_model)",
    refs=["arXiv:2006.11239"],
    example="uniform(0, 3, 3), d_model=4",
    numerics="full",
)
def timestep(t: Value, *, d_model: PositiveInt, base: PositiveFloat = 10_000.0) -> Value:
    """Fixed waves [..., d_model] that tell a denoiser its noise level t [...]."""
    return _paired(*_waves(t, _frequencies(d_model, base)), "half")


class RopeScaling(Config):
    """Slows the rotations by `factor`.

    With a `context`, pairs that turn more than `high` times within it keep their speed, those
    that turn less than `low` times are slowed in full, and the rest in between.
    """

    factor: PositiveFloat
    low: float = 1.0
    high: float = 4.0
    context: PositiveInt | None = None

    @model_validator(mode="after")
    def _ordered(self) -> RopeScaling:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self

    def applied(self, frequencies: NDArray[Any]) -> NDArray[Any]:
        if self.context is None:
            return frequencies / self.factor
        turns = self.context * frequencies / (2 * math.pi)
        kept = np.clip((turns - self.low) / (self.high - self.low), 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@op(
    "positional.rope",
    formula="(a, b) -> (a cos - b sin, a sin + b cos), at the angle position * base^(-2m/D)",
    refs=["arXiv:2104.09864", "arXiv:2407.21783"],
    example=[
        "normal(2, 2, 3, 4), offset=2",
        "normal(2, 2, 3, 4), integers(9, 2, 3), layout='half', scaling=dict(factor=8, context=16)",
        "normal(2, 2, 3, 4), cos=normal(3, 2), sin=normal(3, 2)",
    ],
)
def rope(
    x: Value,
    positions: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    *,
    base: PositiveFloat = 10_000.0,
    offset: Size = 0,
    layout: Layout = "interleaved",
    scaling: RopeScaling | None = None,
) -> Value:
    """Rotates pairs of x [B, H, L, D] by angles that grow with the position.

    `positions` is [L] or [B, L], and by default offset, offset + 1, ... Tables `cos` and `sin`
    [L, D/2] replace the computed ones.
    """
    T.expect_axes(x, "x", "B, H, L, D")
    batch, _, length, depth = x.shape
    frequencies = _frequencies(depth, base)
    if cos is not None and sin is not None and positions is None:
        T.expect_shape(cos, "cos", (length, depth // 2))
        T.expect_shape(sin, "sin", cos.shape)
    elif cos is None and sin is None:
        positions = T.arange(length) + offset if positions is None else positions
        if positions.shape not in ((length,), (1, length), (batch, length)):
            raise InputError(f"positions {show(positions.shape)} must be [L] or [B, L] of {x.type}")
        speeds = scaling.applied(frequencies) if scaling else frequencies
        cos, sin = _waves(positions[..., None, :], speeds)
    else:
        raise InputError("give either positions, or both cos and sin")
    a, b = T.split(x, [depth // 2] * 2) if layout == "half" else (x[..., ::2], x[..., 1::2])
    return _paired(a * cos - b * sin, a * sin + b * cos, layout).to(T.to_float(x).dtype)


def _alibi_slopes(heads: int) -> list[float]:
    whole = 1 << (heads.bit_length() - 1)
    between = [2 ** (-4 * (2 * h + 1) / whole) for h in range(heads - whole)]
    return [2 ** (-8 * (h + 1) / whole) for h in range(whole)] + between


@op(
    "positional.alibi",
    formula="scores - slope[h] * abs(p(i) - j), and when causal, -inf for j > p(i)",
    refs=["arXiv:2108.12409"],
    example=["normal(2, 3, 2, 4)", "normal(2, 2, 3, 3), uniform(0.1, 1, 2), causal=False"],
    numerics="full",
)
def alibi(scores: Value, slopes: Value | None = None, *, causal: bool = True) -> Value:
    """Lowers attention scores [B, H, L, S] in proportion to distance, at a rate for each head."""
    T.expect_axes(scores, "scores", "B, H, L, S")
    slopes = T.constant(_alibi_slopes(int(scores.shape[1]))) if slopes is None else slopes
    behind = distances(*scores.shape[2:])
    biased = scores - T.along(slopes, scores, 1, "slopes") * abs(behind)
    return T.where(behind >= 0, biased, -math.inf) if causal else biased
