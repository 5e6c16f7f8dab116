"""Attention over q [B, H, L, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv].

Query i stands at position i + S - L, so that decoding with cached keys needs no special case. A
boolean mask is true where attention is allowed, and a float mask is added to the scores. With
`segments` [B, S], a query sees only the keys that have the same number as its own position.
"""

from __future__ import annotations

import math
from functools import partial

from pydantic import PositiveInt

from plait.errors import InputError
from plait.ops import Size, Value, op
from plait.ops import tensor as T
from plait.ops.catalogue import masking, probability
from plait.ops.catalogue.masking import distances
from plait.ops.catalogue.probability import Probability
from plait.ops.primitives.control import Values
from plait.ops.sizes import larger, show, smaller

_QKV = "normal(2, 2, 3, 4), normal(2, 2, 3, 4), normal(2, 2, 3, 4)"
_GROUPED = "normal(2, 4, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4)"
_PADDING = "integers(3, 2, 1, 1, 5) > 0"
_SEGMENTS = "segments=np.array([[1, 1, 1, 2, 2], [1, 2, 2, 2, 3]])"
_attention = partial(op, numerics="low", on_sequences="attends")


def _expect_heads(q: Value, k: Value, v: Value) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        T.expect_axes(x, name, "B, H, L, D")
    if q.shape[3] != k.shape[3] or k.shape[1:3] != v.shape[1:3]:
        raise InputError(
            f"q {show(q.shape)}, k {show(k.shape)} and v {show(v.shape)} do not fit together",
            hint="q and k need the same depth, and k and v the same heads and length",
        )


def _same_segment(segments: Value, queries: Value, keys: Value) -> Value:
    """[B, 1, queries, keys], for queries and keys at these positions."""
    own, others = T.take(segments, queries, 1), T.take(segments, keys, 1)
    return T.equal(own[:, None, :, None], others[:, None, None, :])


def _within_segments(q: Value, k: Value, mask: Value | None, segments: Value) -> Value:
    """A mask in place of `segments`, so that a kernel that takes only the former still serves."""
    queries, keys = q.shape[2], k.shape[2]
    T.expect_shape(segments, "segments", (q.shape[0], keys))
    same = _same_segment(segments, T.arange(queries) + (keys - queries), T.arange(keys))
    return masking.narrowed(mask, same)


@_attention(
    "attention.sdpa",
    formula="softmax(scale * q @ k.T + mask) @ v",
    refs=["arXiv:1706.03762"],
    example=[f"{_QKV}, causal=True", f"{_QKV}, integers(2, 2, 1, 3, 3) > 0, scale=0.3"],
)
def sdpa(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    segments: Value | None = None,
    *,
    causal: bool = False,
    dropout: Probability = 0.0,
    scale: float | None = None,
) -> Value:
    """Scaled dot-product attention. A query with no allowed key gives zeros."""
    _expect_heads(q, k, v)
    if segments is not None:
        mask = _within_segments(q, k, mask, segments)
        return sdpa(q, k, v, mask, causal=causal, dropout=dropout, scale=scale)
    scale = 1 / math.sqrt(float(q.shape[-1])) if scale is None else scale
    scores = T.full_precision(q @ k.swap()) * scale
    if mask is not None:
        scores = masking.apply(scores, mask)
    if causal:
        scores = T.where(distances(*scores.shape[-2:]) >= 0, scores, -math.inf)
    if k.shape[2] == 0 or (mask is None and not (causal and q.shape[2] != k.shape[2])):
        weights = probability.softmax(scores)
    else:
        blind = T.equal(scores.max(-1, keepdim=True), -math.inf)
        weights = T.where(blind, 0, probability.softmax(T.where(blind, 0, scores)))
    return probability.dropout(weights, p=dropout).to(v.dtype) @ v


@_attention(
    "attention.gqa",
    formula="sdpa, in which query head h reads key-value head floor(h * Hkv / H)",
    refs=["arXiv:2305.13245"],
    example=[f"{_GROUPED}", f"{_GROUPED}, {_PADDING}, causal=True", f"{_GROUPED}, {_SEGMENTS}"],
)
def gqa(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    segments: Value | None = None,
    *,
    causal: bool = False,
    dropout: Probability = 0.0,
    scale: float | None = None,
) -> Value:
    """Grouped-query attention: each key-value head serves a run of query heads."""
    _expect_heads(q, k, v)
    if segments is not None:
        mask = _within_segments(q, k, mask, segments)
        return gqa(q, k, v, mask, causal=causal, dropout=dropout, scale=scale)
    heads, shared = int(q.shape[1]), int(k.shape[1])
    if not shared or heads % shared:
        divisors = [str(n) for n in range(1, heads + 1) if heads % n == 0]
        raise InputError(
            f"{heads} query heads cannot share {shared} key-value heads",
            hint=f"set the number of key-value heads to one of {', '.join(divisors)}",
        )
    k, v = (T.repeat_each(x, heads // shared, 1) for x in (k, v))
    return sdpa(q, k, v, mask, causal=causal, dropout=dropout, scale=scale)


@_attention(
    "attention.mqa",
    formula="sdpa, in which every query head reads the one key-value head",
    refs=["arXiv:1911.02150"],
    example="normal(2, 3, 3, 4), normal(2, 1, 3, 4), normal(2, 1, 3, 4), causal=True",
)
def mqa(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    segments: Value | None = None,
    *,
    causal: bool = False,
    dropout: Probability = 0.0,
    scale: float | None = None,
) -> Value:
    """Multi-query attention."""
    _expect_heads(q, k, v)
    if k.shape[1] != 1:
        raise InputError(f"takes 1 key-value head, got {k.shape[1]}", hint="use attention.gqa")
    return gqa(q, k, v, mask, segments, causal=causal, dropout=dropout, scale=scale)


def _in_blocks(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    segments: Value | None,
    block_size: int,
    window: int | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Value:
    """Attends one block of queries at a time, to the keys that are within its reach.

    Nothing is carried from block to block and each is recomputed for the backward pass. A loop
    over keys would have to keep its running output from every step, as large as all the scores.
    """
    _expect_heads(q, k, v)
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        masking.expect_fit(mask, (*q.shape[:3], keys))
        mask = mask.reshape(*[1] * (4 - mask.ndim), *mask.shape)
    if segments is not None:
        T.expect_shape(segments, "segments", (q.shape[0], keys))
    block: Size = larger(smaller(block_size, queries), 1)
    blocks = (queries + block - 1) // block
    # The last block is filled up with copies of the last query.
    rows = T.minimum(T.arange(blocks * block), queries - 1).reshape(blocks, block)
    # Widened here, once, so that a block with a window casts only the keys that it takes.
    wide_k, wide_v = T.full_precision(k), T.full_precision(v)

    def attend(_: Values, this: Values) -> tuple[Values, Values]:
        q_block, row = this
        position, column, near = row + (keys - queries), T.arange(keys), (wide_k, wide_v)
        given = mask if mask is None or mask.shape[2] == 1 else T.take(mask, row, 2)
        if window is not None:
            span = smaller(block + (window - 1) * (1 if causal else 2), keys)
            column = T.clamp(position[0] - (window - 1), 0, keys - span) + T.arange(span)
            near = T.take(wide_k, column, 2), T.take(wide_v, column, 2)
            given = given if given is None or given.shape[3] == 1 else T.take(given, column, 3)
        behind = position[:, None] - column
        if causal:
            given = masking.narrowed(given, behind >= 0)
        if window is not None:
            given = masking.narrowed(given, abs(behind) < window)
        if segments is not None:
            given = masking.narrowed(given, _same_segment(segments, position, column))
        near = near[0].to(k.dtype), near[1].to(v.dtype)
        return (), (gqa(q_block, *near, given, dropout=dropout, scale=scale),)

    _, (y,) = T.scan(attend, [], [T.move_axis(T.take(q, rows, 2), 2, 0), rows], recompute=True)
    y = T.move_axis(y, 0, 2).reshape(*y.shape[1:3], blocks * block, y.shape[4])
    return T.narrow(y, 2, 0, queries)


@_attention(
    "attention.flash",
    formula="gqa, computed for block_size queries at a time",
    refs=["arXiv:2112.05682", "arXiv:2205.14135"],
    example=[f"{_QKV}, causal=True, block_size=2", f"{_GROUPED}, {_PADDING}, block_size=2"],
)
def flash(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    segments: Value | None = None,
    *,
    causal: bool = False,
    dropout: Probability = 0.0,
    scale: float | None = None,
    block_size: PositiveInt = 64,
) -> Value:
    """Attention that holds the scores of one block of queries at a time, in both passes."""
    return _in_blocks(q, k, v, mask, segments, block_size, None, causal, dropout, scale)


@_attention(
    "attention.sliding_window",
    formula="gqa over the keys j with 0 <= p(i) - j < window, or abs(p(i) - j) < window",
    refs=["arXiv:2004.05150"],
    example=[
        f"{_GROUPED}, window=2, block_size=2",
        f"{_QKV}, window=2",
        f"{_GROUPED}, {_SEGMENTS}, window=3, block_size=2",
        f"{_GROUPED}, {_PADDING}, window=2, causal=False, block_size=2",
    ],
)
def sliding_window(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    segments: Value | None = None,
    *,
    window: PositiveInt = 512,
    causal: bool = True,
    dropout: Probability = 0.0,
    scale: float | None = None,
    block_size: PositiveInt = 64,
) -> Value:
    """Attention to nearby keys only, with matrix products linear in the length."""
    return _in_blocks(q, k, v, mask, segments, block_size, window, causal, dropout, scale)
