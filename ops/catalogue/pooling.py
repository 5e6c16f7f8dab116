"""Pooling. A rectangle is pooled one axis at a time, which gives the same values for less work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from plait.errors import InputError
from plait.ops import Size, Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.convolution import Extent, Margin, per_axis
from plait.ops.sizes import smaller


class _Windows(NamedTuple):
    """For one axis, [windows, width] each: where to read, and whether that counts."""

    at: Value
    real: Value
    padded: Value
    """Real, or within the declared padding."""


def _sliding(
    x: Value,
    kernel_size: Extent,
    stride: Extent | None,
    padding: Margin,
    dilation: Extent,
    ceil: bool,
) -> list[_Windows]:
    T.expect_axes(x, "x", "B, C, H, W")

    def windows(length: Size, kernel: int, step: int, margin: int, gap: int) -> _Windows:
        if margin > kernel // 2:
            raise InputError(f"padding {margin} is more than half of the kernel_size {kernel}")
        room = length + 2 * margin - gap * (kernel - 1) - 1
        count = room // step + 1
        if ceil:  # A last, partial window counts if it starts before the padding does.
            count = smaller((room + step - 1) // step, (length + margin - 1) // step) + 1
        if isinstance(count, int) and count < 1:
            raise InputError(f"an axis of {length} is too short for a kernel_size of {kernel}")
        index = (T.arange(count) * step - margin)[:, None] + T.arange(kernel) * gap
        real = (index >= 0) & (index < length)
        return _Windows(T.where(real, index, 0), real, index < length + margin)

    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size}
    sizes |= {"padding": padding, "dilation": dilation}
    return list(map(windows, x.shape[2:], *(per_axis(n, 2, key) for key, n in sizes.items())))


def _adaptive(x: Value, output_size: Extent) -> list[_Windows]:
    T.expect_axes(x, "x", "B, C, H, W")

    def windows(length: Size, count: int) -> _Windows:
        if length == 0:
            raise InputError("cannot pool an empty axis")
        window = T.arange(count)[:, None]
        width = length // count + (0 if length % count == 0 else 2)
        index = window * length // count + T.arange(width)
        real = index * count < (window + 1) * length
        return _Windows(T.where(real, index, 0), real, real)

    return list(map(windows, x.shape[2:], per_axis(output_size, 2, "output_size")))


def _pool(x: Value, axes: list[_Windows], reduce: Callable[[Value, _Windows], Value]) -> Value:
    x = T.to_float(x)
    for windows in reversed(axes):
        x = reduce(T.take(x, windows.at, -1), windows).swap()
    return x


def _first_largest(cells: Value, windows: _Windows) -> Value:
    """Unlike a maximum, this gives the whole gradient of a tie to its first member."""
    cells = T.where(windows.real, cells, -math.inf)
    return T.take_along(cells, T.argmax(cells)[..., None])[..., 0]


def _mean(cells: Value, windows: _Windows) -> Value:
    return T.where(windows.real, cells, 0).sum(-1) / windows.padded.sum(-1)


@op(
    "pooling.max_pool2d",
    formula="max of x over each window",
    refs=["torch.nn.functional.max_pool2d"],
    example=[
        "normal(2, 2, 4, 4)",
        "normal(1, 2, 6, 5), kernel_size=3, stride=2, padding=1, dilation=[1, 2], ceil_mode=True",
    ],
)
def max_pool2d(
    x: Value,
    *,
    kernel_size: Extent = 2,
    stride: Extent | None = None,
    padding: Margin = 0,
    dilation: Extent = 1,
    ceil_mode: bool = False,
) -> Value:
    """The largest value in each window of x [B, C, H, W]. By default the windows tile it."""
    return _pool(x, _sliding(x, kernel_size, stride, padding, dilation, ceil_mode), _first_largest)


@op(
    "pooling.avg_pool2d",
    formula="mean of x over each window",
    refs=["torch.nn.functional.avg_pool2d"],
    example=[
        "normal(1, 2, 6, 5), kernel_size=3, stride=2, padding=1, ceil_mode=True",
        "normal(2, 2, 4, 4), padding=1, count_include_pad=False",
    ],
)
def avg_pool2d(
    x: Value,
    *,
    kernel_size: Extent = 2,
    stride: Extent | None = None,
    padding: Margin = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window of x [B, C, H, W]. By default the windows tile it."""
    axes = _sliding(x, kernel_size, stride, padding, 1, ceil_mode)
    return _pool(x, [w if count_include_pad else w._replace(padded=w.real) for w in axes], _mean)


@op(
    "pooling.adaptive_max_pool2d",
    formula="y[i] = max of x[floor(i * n / size) : ceil((i + 1) * n / size)], on both axes",
    refs=["torch.nn.functional.adaptive_max_pool2d"],
    example="normal(1, 2, 5, 4), output_size=[3, 2]",
)
def adaptive_max_pool2d(x: Value, *, output_size: Extent) -> Value:
    """Max pooling of x [B, C, H, W] to a fixed size, whatever its own."""
    return _pool(x, _adaptive(x, output_size), _first_largest)


@op(
    "pooling.adaptive_avg_pool2d",
    formula="y[i] = mean of x[floor(i * n / size) : ceil((i + 1) * n / size)], on both axes",
    refs=["torch.nn.functional.adaptive_avg_pool2d"],
    example="normal(1, 2, 5, 4), output_size=[3, 2]",
)
def adaptive_avg_pool2d(x: Value, *, output_size: Extent) -> Value:
    """Average pooling of x [B, C, H, W] to a fixed size, whatever its own."""
    return _pool(x, _adaptive(x, output_size), _mean)


@op(
    "pooling.sequence",
    formula="x at the first or last position where the mask is true, or its mean or max over those",
    refs=["arXiv:1908.10084"],
    example=[
        "normal(2, 3, 4), np.array([[1, 1, 0], [0, 1, 1]]) > 0",
        "normal(2, 3, 4), np.array([[1, 1, 0], [0, 1, 1]]) > 0, mode='last'",
        "normal(2, 3, 4), np.array([[1, 1, 0], [0, 1, 1]]) > 0, mode='max'",
        "normal(2, 3, 4), mode='first'",
    ],
)
def sequence(
    x: Value,
    mask: Value | None = None,
    *,
    mode: Literal["mean", "max", "first", "last"] = "mean",
) -> Value:
    """One vector for each row of x [B, L, D], from where the mask [B, L] is true."""
    T.expect_axes(x, "x", "B, L, D")
    if mask is None and mode == "max":
        return x.max(1)
    if mask is None:
        return x.mean(1) if mode == "mean" else x[:, 0 if mode == "first" else -1]
    T.expect_shape(mask, "mask", x.shape[:2])
    real = mask.to("bool")
    T.check(real.any(1), "a row of the mask has no real position")
    if mode == "mean":
        return T.where(real[..., None], x, 0).sum(1) / real.sum(1, keepdim=True)
    if mode == "max":
        return T.where(real[..., None], x, -math.inf).max(1)
    position = T.argmax(real if mode == "first" else T.cumsum(real))
    return T.take_along(x, position[:, None, None], 1)[:, 0]
