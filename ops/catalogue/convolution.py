"""Convolutions over x [B, C, ...], with weights in PyTorch's layouts.

A size is one integer, or one for each axis after the channels.
"""

from __future__ import annotations

from collections.abc import Callable

from pydantic import NonNegativeInt, PositiveInt

from plait.errors import InputError
from plait.ops import ZEROS, Init, Value, op, parameter
from plait.ops import tensor as T
from plait.ops.sizes import PositiveSize, product

Extent = PositiveInt | tuple[PositiveInt, ...]
Margin = NonNegativeInt | tuple[NonNegativeInt, ...]


def per_axis(size: int | tuple[int, ...], axes: int, key: str) -> tuple[int, ...]:
    if not isinstance(size, int) and len(size) != axes:
        raise InputError(f"{key} must be one integer or a list of {axes}, got {list(size)}")
    return (size,) * axes if isinstance(size, int) else size


def _convolve(
    x: Value,
    out_channels: PositiveSize,
    kernel_size: Extent,
    groups: int,
    bias: bool,
    init: Init | None,
    **sizes: Margin,
) -> Value:
    channels = x.shape[1]
    if channels % groups != 0 or out_channels % groups != 0:
        raise InputError(
            f"{channels} input and {out_channels} output channels cannot form {groups} groups",
            hint="choose a number of groups that divides both",
        )
    geometry = {key: per_axis(size, x.ndim - 2, key) for key, size in sizes.items()}
    whole, grouped = (channels, out_channels)[:: 1 if "output_padding" in sizes else -1]
    shape = (whole, grouped // groups, *per_axis(kernel_size, x.ndim - 2, "kernel_size"))
    default = Init.fan_in(product(shape[1:]))
    y = T.conv(x, parameter("weight", shape, init or default), groups=groups, **geometry)
    if not bias:
        return y
    return y + T.along(parameter("bias", (out_channels,), ZEROS if init else default), y, 1, "bias")


def _declare(layout: str, *examples: str) -> Callable[..., Value]:
    def conv(
        x: Value,
        *,
        out_channels: PositiveSize,
        kernel_size: Extent,
        in_channels: PositiveSize | None = None,
        stride: Extent = 1,
        padding: Margin = 0,
        dilation: Extent = 1,
        groups: PositiveInt = 1,
        bias: bool = True,
        init: Init | None = None,
    ) -> Value:
        T.expect_axes(x, "x", layout)
        T.expect_size(in_channels, x.shape[1], "in_channels")
        sizes = {"stride": stride, "padding": padding, "dilation": dilation}
        return _convolve(x, out_channels, kernel_size, groups, bias, init, **sizes)

    name = f"conv{layout.count(',') - 1}d"
    conv.__doc__ = f"Slides learned filters over x [{layout}]. It starts as PyTorch's does."
    return op(
        f"convolution.{name}",
        formula="y[o, i] = bias[o] + sum weight[o, c, k] x[c, i * stride + k * dilation - padding]",
        refs=[f"torch.nn.functional.{name}"],
        example=examples,
        numerics="low",
    )(conv)


conv1d = _declare(
    "B, C, L", "normal(2, 2, 7), out_channels=4, kernel_size=2, dilation=2, groups=2, padding=1"
)
conv2d = _declare(
    "B, C, H, W",
    "normal(2, 2, 4, 5), out_channels=3, kernel_size=3, padding=1, stride=[1, 2]",
    "normal(1, 2, 3, 3), out_channels=2, kernel_size=[1, 2], groups=2, bias=False",
)
conv3d = _declare("B, C, D, H, W", "normal(1, 2, 3, 3, 3), out_channels=2, kernel_size=2")


@op(
    "convolution.conv_transpose2d",
    formula="y[o, i * stride + k * dilation - padding] += weight[c, o, k] * x[c, i], plus bias[o]",
    refs=["torch.nn.functional.conv_transpose2d"],
    example=[
        "normal(2, 2, 2, 3), out_channels=3, kernel_size=3, stride=2, padding=1, output_padding=1",
        "normal(1, 2, 2, 2), out_channels=4, kernel_size=2, dilation=2, groups=2, bias=False",
    ],
    numerics="low",
)
def conv_transpose2d(
    x: Value,
    *,
    out_channels: PositiveSize,
    kernel_size: Extent,
    in_channels: PositiveSize | None = None,
    stride: Extent = 1,
    padding: Margin = 0,
    output_padding: Margin = 0,
    dilation: Extent = 1,
    groups: PositiveInt = 1,
    bias: bool = True,
    init: Init | None = None,
) -> Value:
    """The adjoint of `convolution.conv2d`, which enlarges x [B, C, H, W] by its stride."""
    T.expect_axes(x, "x", "B, C, H, W")
    T.expect_size(in_channels, x.shape[1], "in_channels")
    limits = map(max, per_axis(stride, 2, "stride"), per_axis(dilation, 2, "dilation"))
    extras = per_axis(output_padding, 2, "output_padding")
    if any(extra >= limit for extra, limit in zip(extras, limits, strict=True)):
        raise InputError("output_padding must be smaller than the stride or the dilation")
    sizes = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": extras}
    return _convolve(x, out_channels, kernel_size, groups, bias, init, **sizes)
