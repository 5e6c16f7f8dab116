"""Convolutions and linear systems in MLX, which has channels last and no solver on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx


def conv(
    x: mx.array,
    weight: mx.array,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> mx.array:
    if groups > 1 and x.ndim == 5:  # MLX has groups in one and two dimensions only.
        pairs = zip(mx.split(x, groups, 1), mx.split(weight, groups, 0), strict=True)
        geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        return mx.concatenate([conv(*pair, groups=1, **geometry) for pair in pairs], 1)
    x, weight = mx.moveaxis(x, 1, -1), mx.moveaxis(weight, 1, -1)
    y = mx.conv_general(x, weight, list(stride), list(padding), list(dilation), groups=groups)
    return mx.moveaxis(y, -1, 1)


def conv_transpose(
    x: mx.array,
    weight: mx.array,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int],
) -> mx.array:
    """A convolution of the spread-out input with the mirrored kernel."""
    channels, outputs, *kernel = weight.shape
    grouped = weight.reshape(groups, channels // groups, outputs, *kernel).swapaxes(1, 2)
    mirrored = grouped.reshape(groups * outputs, -1, *kernel)
    for i, size in enumerate(kernel):
        mirrored = mx.take(mirrored, mx.arange(size - 1, -1, -1), i + 2)
        margin = dilation[i] * (size - 1) - padding[i]
        x = _spread(x, i + 2, stride[i], margin, margin + output_padding[i])
    ones, zeros = [1] * len(kernel), [0] * len(kernel)
    return conv(x, mirrored, stride=ones, padding=zeros, dilation=dilation, groups=groups)


def _spread(x: mx.array, dim: int, stride: int, before: int, after: int) -> mx.array:
    """Elements `stride` apart along an axis, with zeros between. A negative margin crops."""
    source = mx.arange(-before, (x.shape[dim] - 1) * stride + 1 + after)
    there = (source >= 0) & (source % stride == 0) & (source < x.shape[dim] * stride)
    taken = mx.take(x, mx.where(there, source // stride, 0), dim)
    return mx.where(there.reshape(-1, *[1] * (x.ndim - dim - 1)), taken, 0)


def _eliminate(a: mx.array, b: mx.array) -> mx.array:
    """Gauss-Jordan elimination with partial pivoting."""
    size = a.shape[-1]
    system, rows = mx.concatenate([a, b], -1), mx.arange(size)[:, None]
    for i in range(size):
        best = mx.argmax(mx.abs(system[..., i:, i : i + 1]), -2, keepdims=True) + i
        pivot = mx.take_along_axis(system, best, -2)
        pivot = pivot / pivot[..., i : i + 1]
        system = mx.where(rows == best, system[..., i : i + 1, :], system)
        system = mx.where(rows == i, pivot, system - system[..., i : i + 1] * pivot)
    return system[..., size:]


solve = mx.custom_function(_eliminate)


@solve.vjp
def _solve_backward(inputs: Sequence[mx.array], cotangent: mx.array, x: mx.array) -> Any:
    for_b = _eliminate(inputs[0].swapaxes(-1, -2).conj(), cotangent)
    return -for_b @ x.swapaxes(-1, -2).conj(), for_b
