"""Ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from plait.errors import InputError
from plait.ops import Size, Value, op
from plait.ops import tensor as T
from plait.ops.sizes import Symbolic, larger, product, show, smaller
from plait.ops.types import axis

MAX_PIECES = 10_000


@op(
    "shape.reshape",
    formula="the same elements in row-major order",
    refs=["torch.reshape"],
    example="normal(2, 3, 4), shape=[-1, 6]",
)
def reshape(x: Value, *, shape: tuple[Size, ...]) -> Value:
    """Gives x another shape, in which one size may be -1."""
    return x.reshape(*shape)


@op(
    "shape.flatten",
    formula="reshape, with the axes from start_dim to end_dim as one",
    refs=["torch.nn.Flatten"],
    example="normal(2, 3, 4)",
)
def flatten(x: Value, *, start_dim: int = 1, end_dim: int = -1) -> Value:
    """Merges a run of axes, by default all but the batch."""
    start, end = axis(start_dim, x.ndim), axis(end_dim, x.ndim) + 1
    if start >= end:
        raise InputError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return x.reshape(*x.shape[:start], product(x.shape[start:end]), *x.shape[end:])


@op(
    "shape.unsqueeze",
    formula="reshape, with a new axis of 1 at each dim",
    refs=["numpy.expand_dims"],
    example="normal(3, 4), dim=[1, -1]",
)
def unsqueeze(x: Value, *, dim: int | tuple[int, ...]) -> Value:
    """Adds one or more axes of length 1. `dim` counts the axes of the result."""
    dims = (dim,) if isinstance(dim, int) else dim
    for position in sorted(axis(d, x.ndim + len(dims)) for d in dims):
        x = T.unsqueeze(x, position)
    return x


@op(
    "shape.transpose",
    formula="y[..., j, i] = x[..., i, j]",
    refs=["torch.transpose"],
    example="normal(2, 3, 4), dim0=0",
)
def transpose(x: Value, *, dim0: int = -2, dim1: int = -1) -> Value:
    """Swaps two axes."""
    return x.swap(dim0, dim1)


@op(
    "shape.permute",
    formula="axis i of y is axis dims[i] of x",
    refs=["torch.permute"],
    example="normal(2, 3, 4), dims=[2, 0, 1]",
)
def permute(x: Value, *, dims: tuple[int, ...]) -> Value:
    """Puts the axes in another order."""
    return x.permute(*dims)


@op(
    "shape.concat",
    formula="the tensors one after another along dim",
    refs=["torch.cat"],
    example="normal(2, 3), normal(2, 1)",
)
def concat(*tensors: Value, dim: int = -1) -> Value:
    """Joins one or more tensors along an axis."""
    if not tensors:
        raise InputError("needs at least one input")
    return T.concat(tensors, axis(dim, tensors[0].ndim))


@op(
    "shape.split",
    formula="concat(pieces, dim) = x",
    refs=["torch.split"],
    example=["normal(2, 5), split_size=2", "normal(3, 2), split_size=[1, 2], dim=0"],
)
def split(
    x: Value,
    *,
    split_size: PositiveInt | Annotated[tuple[NonNegativeInt | Symbolic, ...], Field(min_length=1)],
    dim: int = -1,
) -> tuple[Value, ...]:
    """Cuts an axis into pieces of one size (the last may be shorter) or of listed sizes."""
    if not isinstance(split_size, int):
        return T.split(x, split_size, dim)
    whole, rest = divmod(int(x.shape[axis(dim, x.ndim)]), split_size)
    if whole > MAX_PIECES:
        raise InputError(f"{whole:,} pieces are more than the limit of {MAX_PIECES:,}")
    sizes: Sequence[int] = [split_size] * whole + ([rest] if rest or not whole else [])
    return T.split(x, sizes, dim)


@op(
    "shape.slice",
    formula="x[start:end] along dim",
    refs=["numpy.ndarray.__getitem__"],
    example=["normal(3, 4), dim=1, start=1, end=3", "normal(3, 4), start=-2"],
)
def sliced(x: Value, *, dim: int = 0, start: int = 0, end: int | None = None) -> Value:
    """A run of indices along an axis, as in Python: negatives count from the end."""
    length = x.shape[axis(dim, x.ndim)]

    def clipped(position: int) -> Size:
        if position < 0:
            return larger(length + position, 0)
        return smaller(position, length) if position else 0

    first, stop = clipped(start), length if end is None else clipped(end)
    never_crosses = start == 0 or end is None
    return T.narrow(x, dim, first, stop - first if never_crosses else larger(stop - first, 0))


@op(
    "shape.select",
    formula="x[index] along dim",
    refs=["torch.select"],
    example="normal(2, 3, 4), dim=1, index=-1",
)
def select(x: Value, *, dim: int, index: int) -> Value:
    """One index of an axis, which is dropped."""
    return x[(slice(None),) * axis(dim, x.ndim) + (index,)]


@op(
    "shape.take",
    formula="y[..., j, ...] = x[..., index[j], ...]",
    refs=["numpy.take"],
    example="normal(3, 4), integers(4, 2, 2), dim=1",
)
def take(x: Value, index: Value, *, dim: int = 0) -> Value:
    """Looks up whole slices: the axis `dim` is replaced by the axes of `index`."""
    return T.take(x, T.checked_index(index, x.shape[axis(dim, x.ndim)], "index"), dim)


@op(
    "shape.gather",
    formula="y[i, j] = x[i, index[i, j]], for dim=1",
    refs=["numpy.take_along_axis"],
    example="normal(3, 4), integers(4, 3, 2)",
)
def gather(x: Value, index: Value, *, dim: int = -1) -> Value:
    """Looks up single elements along an axis. `index` broadcasts to the other axes of x."""
    if index.ndim != x.ndim:
        raise InputError(f"index {show(index.shape)} needs as many axes as x {show(x.shape)}")
    return T.take_along(x, T.checked_index(index, x.shape[axis(dim, x.ndim)], "index"), dim)


@op(
    "shape.pad",
    formula="concat([value] * before, x, [value] * after)",
    refs=["numpy.pad"],
    example="normal(2, 3), before=1, after=2, value=0.5",
)
def pad(
    x: Value,
    *,
    dim: int = -1,
    before: NonNegativeInt = 0,
    after: NonNegativeInt = 0,
    value: float = 0.0,
) -> Value:
    """Lengthens an axis with a constant."""
    return T.pad(x, dim, before, after, value)


@op(
    "shape.upsample",
    formula="y[b, c, i, j] = x[b, c, i // factor, j // factor]",
    refs=["torch.nn.functional.interpolate"],
    example="normal(1, 2, 2, 3)",
)
def upsample(x: Value, *, factor: PositiveInt = 2) -> Value:
    """Enlarges every axis after [B, C] by repeating the nearest element."""
    T.expect_axes(x, "x", "B, C, ..., W")
    for dim in range(2, x.ndim):
        x = T.repeat_each(x, factor, dim)
    return x


@op(
    "shape.view_as_heads",
    formula="y[b, h, l, d] = x[b, l, h * D + d]",
    refs=["arXiv:1706.03762"],
    example="normal(2, 3, 8), num_heads=2",
)
def view_as_heads(x: Value, *, num_heads: PositiveInt) -> Value:
    """[B, L, H * D] to [B, H, L, D]."""
    T.expect_axes(x, "x", "B, L, width")
    batch, length, width = x.shape
    if width % num_heads != 0:
        raise InputError(
            f"a width of {width} cannot be split into {num_heads} heads",
            hint="choose a number of heads that divides the width",
        )
    return x.reshape(batch, length, num_heads, width // num_heads).swap(1, 2)


@op(
    "shape.merge_heads",
    formula="y[b, l, h * D + d] = x[b, h, l, d]",
    refs=["arXiv:1706.03762"],
    example="normal(2, 2, 3, 4)",
)
def merge_heads(x: Value) -> Value:
    """[B, H, L, D] to [B, L, H * D]."""
    T.expect_axes(x, "x", "B, H, L, D")
    batch, heads, length, depth = x.shape
    return x.swap(1, 2).reshape(batch, length, heads * depth)
