"""Everything that a composite is written with, under one name: `from plait.ops import tensor`."""

# ruff: noqa: F401, I001
from __future__ import annotations

from collections.abc import Sequence

from plait.errors import InputError
from plait.ops.primitives.control import (
    check, scan, while_loop,
)  # fmt: skip
from plait.ops.primitives.elementwise import (
    absolute, add, atan2, bitwise_and, bitwise_or, bitwise_xor, clamp, cos, divide, equal, erf,
    exp, expm1, floor, floor_divide, imag, is_finite, less, less_equal, log, log1p, maximum,
    minimum, multiply, negative, power, real, remainder, round_even, shift_left, shift_right,
    sigmoid, sign, sin, sqrt, subtract, tanh, to_complex, where,
)  # fmt: skip
from plait.ops.primitives.linear import (
    conv, fft, grouped_matmul, matmul, solve,
)  # fmt: skip
from plait.ops.primitives.movement import (
    broadcast, concat, full, move_axis, narrow, pad, permute, put, reshape, scatter_add, split,
    stack, subscript, swap, take, take_along, unsqueeze,
)  # fmt: skip
from plait.ops.primitives.reductions import (
    argmax, argsort, cumsum, reduce_max, reduce_mean, reduce_min, reduce_prod, reduce_sum,
)  # fmt: skip
from plait.ops.primitives.sources import (
    arange, cast, constant, full_precision, normal, stop_gradient, to_float, uniform,
)  # fmt: skip
from plait.ops.sizes import Size, show
from plait.ops.types import axis, is_integer
from plait.ops.value import Value


def checked_index(index: Value, size: Size, what: str) -> Value:
    """Indices that are safe to use. If any was outside 0 to size - 1, the call is an error."""
    if not is_integer(index.dtype):
        raise InputError(f"{what} must be integers, got {index.dtype}")
    index = index.to("int64")
    valid = (index >= 0) & (index < size)
    check(valid, f"{what} must lie between 0 and {{}}", constant(size - 1))
    return where(valid, index, 0)


def flip(x: Value, dim: int = -1) -> Value:
    return take(x, (x.shape[dim] - 1) - arange(x.shape[dim]), dim)


def repeat_each(x: Value, count: Size, dim: int) -> Value:
    """As numpy.repeat."""
    dim = axis(dim, x.ndim)
    before, length, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    copies = broadcast(unsqueeze(x, dim + 1), (*before, length, count, *after))
    return x if count == 1 else copies.reshape(*before, length * count, *after)


def one_hot(index: Value, size: Size) -> Value:
    """Boolean, with the classes on a new last axis."""
    return equal(index[..., None], arange(size))


def eye(size: Size) -> Value:
    """Boolean."""
    return one_hot(arange(size), size)


def expect_axes(x: Value, name: str, layout: str) -> None:
    """Refuse `x` unless it has the axes of a layout such as "B, H, L, D" or "..., N, N"."""
    labels = layout.split(", ")
    fixed = [label for label in labels if label != "..."]
    fits = x.ndim >= len(fixed) if "..." in labels else x.ndim == len(fixed)
    if fits:
        lead = labels.index("...") if "..." in labels else len(labels)
        sizes = (*x.shape[:lead], *x.shape[x.ndim - len(fixed) + lead :])
        fits = len(set(zip(fixed, sizes, strict=True))) == len(set(fixed))
    if not fits:
        raise InputError(f"{name} must be [{layout}], got {show(x.shape)}")


def expect_size(given: Size | None, found: Size, key: str) -> Size:
    """A size that follows from an input, checked against the config `key` if that was given."""
    if given is not None and given != found:
        raise InputError(
            f"{key} is {given}, but the input has {found}", hint=f"leave {key} out to infer it"
        )
    return found


def expect_shape(x: Value, name: str, shape: Sequence[Size]) -> None:
    if x.shape != tuple(shape):
        raise InputError(f"{name} must be {show(shape)}, got {show(x.shape)}")


def along(vector: Value, x: Value, dim: int, name: str) -> Value:
    """A vector with one value for each index of x's axis `dim`, shaped to broadcast against x."""
    dim = axis(dim, x.ndim)
    expect_shape(vector, name, x.shape[dim : dim + 1])
    return vector.reshape(x.shape[dim], *[1] * (x.ndim - dim - 1))
