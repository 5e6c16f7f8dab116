"""Attention masks. A boolean one is true where attention is allowed; a float one is added."""

from __future__ import annotations

import math
from typing import NamedTuple

from plait.errors import InputError
from plait.ops import Size, Value, op
from plait.ops import tensor as T
from plait.ops.sizes import PositiveSize, Shape, show
from plait.ops.types import is_float


def distances(queries: Size, keys: Size) -> Value:
    """[L, S]: how far each key lies behind each query."""
    return (T.arange(queries) + (keys - queries))[:, None] - T.arange(keys)


def expect_fit(mask: Value, scores: Shape) -> None:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    fits = mask.ndim <= len(scores) and all(size in (1, wanted) for size, wanted in pairs)
    if not fits or not (mask.dtype == "bool" or is_float(mask.dtype)):
        raise InputError(
            f"mask {mask.type} must be boolean or float, and fit scores {show(scores)}",
            hint="masking.padding makes one from a [B, S] mask of real tokens",
        )


def narrowed(mask: Value | None, allowed: Value) -> Value:
    """A mask that also forbids whatever the boolean `allowed` does."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == "bool" else T.where(allowed, mask, -math.inf)


@op(
    "masking.apply",
    formula="scores + mask, or for a boolean mask, scores where it is true and -inf elsewhere",
    refs=["arXiv:1706.03762"],
    example=["normal(2, 3, 3), normal(3, 3)", "normal(2, 3, 3), np.tri(3) > 0"],
)
def apply(scores: Value, mask: Value) -> Value:
    """Masks attention scores, so that a softmax gives forbidden entries no weight."""
    expect_fit(mask, scores.shape)
    return T.where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask


@op(
    "masking.causal",
    formula="0 where j <= i + S - L, else -inf",
    refs=["arXiv:1706.03762"],
    example=["normal(2, 3, 4)", "q_len=2, k_len=3"],
    differentiable=False,
)
def causal(
    scores: Value | None = None,
    *,
    q_len: PositiveSize | None = None,
    k_len: PositiveSize | None = None,
) -> Value:
    """The [L, S] float mask that hides later keys, sized by `scores` or by the lengths."""
    if scores is not None:
        T.expect_axes(scores, "scores", "..., L, S")
        q_len = T.expect_size(q_len, scores.shape[-2], "q_len")
        k_len = T.expect_size(k_len, scores.shape[-1], "k_len")
    if q_len is None:
        raise InputError("needs scores or q_len")
    return T.where(distances(q_len, q_len if k_len is None else k_len) >= 0, 0.0, -math.inf)


@op(
    "masking.padding",
    formula="y[b, 0, 0, s] = mask[b, s] != 0",
    refs=["torch.nn.functional.scaled_dot_product_attention"],
    example="integers(2, 2, 3) > 0",
    differentiable=False,
)
def padding(mask: Value) -> Value:
    """Turns a mask of real tokens [B, S] into the attention mask [B, 1, 1, S]."""
    T.expect_axes(mask, "mask", "B, S")
    return mask.to("bool")[:, None, None, :]


class Aligned(NamedTuple):
    """Rows whose padding is on the right."""

    ids: Value
    mask: Value


@op(
    "masking.left_align",
    formula="each row's ids where the mask is true, in order, and then the others",
    refs=["numpy.argsort"],
    example="integers(9, 2, 3), np.array([[0, 1, 1], [1, 0, 0]]) > 0",
    differentiable=False,
)
def left_align(ids: Value, mask: Value) -> Aligned:
    """Moves the padding of ids [B, L] to the right, so that real tokens start at position 0."""
    T.expect_axes(ids, "ids", "B, L")
    T.expect_shape(mask, "mask", ids.shape)
    real = mask.to("bool")
    order = T.argsort((~real).to("int64"))
    return Aligned(T.take_along(ids, order), T.take_along(real, order))


class Unstacked(NamedTuple):
    """Sequences that stood side by side, each as a row of its own."""

    ids: Value
    mask: Value
    rows: Value
    """[B, K]: where each one went, for `shape.take` to put results side by side again."""


@op(
    "masking.unstack",
    formula="y[b * K + k, l] = ids[b, l, k], which is real if it is not negative",
    refs=["numpy.reshape"],
    example="integers(5, 2, 3, 2) - 1",
    differentiable=False,
)
def unstack(ids: Value) -> Unstacked:
    """Turns ids [B, L, K], of K sequences that are padded with -1, into ids and a mask [B K, L]."""
    T.expect_axes(ids, "ids", "B, L, K")
    batch, length, count = ids.shape
    flat = ids.swap().reshape(batch * count, length)
    return Unstacked(T.maximum(flat, 0), flat >= 0, T.arange(batch * count).reshape(batch, count))
