"""Ops that rearrange elements."""

from __future__ import annotations

from pydantic import PositiveInt

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T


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
