"""Attention over q [B, H, L, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv].

Query i stands at position i + S - L, so that decoding with cached keys needs no special case. A
boolean mask is true where attention is allowed, and a float mask is added to the scores.
"""

from __future__ import annotations

import math

from plait.errors import InputError
from plait.ops import Size, Value, op
from plait.ops import tensor as T
from plait.ops.catalogue import probability
from plait.ops.catalogue.probability import Probability
from plait.ops.types import broadcast_shapes

_QKV = "normal(2, 2, 3, 4), normal(2, 2, 3, 4), normal(2, 2, 3, 4)"


def distances(queries: Size, keys: Size) -> Value:
    """[L, S]: how far each key lies behind each query."""
    return (T.arange(queries) + (keys - queries))[:, None] - T.arange(keys)


@op(
    "attention.sdpa",
    formula="softmax(scale * q @ k.T + mask) @ v",
    refs=["arXiv:1706.03762"],
    example=[f"{_QKV}, causal=True", f"{_QKV}, integers(2, 2, 1, 3, 3) > 0, scale=0.3"],
    numerics="low",
)
def sdpa(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    dropout: Probability = 0.0,
    scale: float | None = None,
) -> Value:
    """Scaled dot-product attention. A query with no allowed key gives zeros."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        T.expect_axes(x, name, "B, H, L, D")
    scale = 1 / math.sqrt(float(q.shape[-1])) if scale is None else scale
    scores = T.full_precision(q @ k.swap()) * scale
    if mask is not None:
        if broadcast_shapes(mask.shape, scores.shape) != scores.shape or "int" in mask.dtype:
            raise InputError(f"mask {mask.type} must be boolean or float, and fit {scores.type}")
        scores = T.where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask
    if causal:
        scores = T.where(distances(*scores.shape[-2:]) >= 0, scores, -math.inf)
    if mask is None and not (causal and q.shape[-2] != k.shape[-2]):
        weights = probability.softmax(scores)
    else:
        blind = T.equal(scores.max(-1, keepdim=True), -math.inf)
        weights = T.where(blind, 0, probability.softmax(T.where(blind, 0, scores)))
    return probability.dropout(weights, p=dropout).to(v.dtype) @ v
