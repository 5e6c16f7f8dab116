"""Attention that holds the scores of one block of queries at a time: arXiv:2112.05682.

`jax.nn.dot_product_attention` stores them all, unless cuDNN runs it.
"""

from __future__ import annotations

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from plait.backends.interpreter import Frame, framed
from plait.backends.jax.primitives import next_key, wide
from plait.backends.jax.traits import query_blocks

_product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@framed
def attention(
    frame: Frame,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    segments: Array | None,
    *,
    causal: bool,
    dropout: float,
    scale: float | None,
    random: bool,
) -> Array:
    batch, heads, queries, depth = q.shape
    shared, keys = k.shape[1:3]
    scale = 1 / math.sqrt(depth) if scale is None else scale
    blocks, size = map(int, query_blocks(q.shape, keys))
    stream = next_key(frame) if random else None
    if mask is not None:
        mask = wide(mask).reshape(*[1] * (4 - mask.ndim), *mask.shape)

    def by_group(x: Array) -> Array:
        """The queries of the heads that share keys are rows of one product, so none is copied."""
        return x.reshape(batch, shared, heads // shared * size, x.shape[3])

    @partial(jax.checkpoint, prevent_cse=blocks == 1)
    def attend(k: Array, v: Array, block: tuple[Array, Array]) -> Array:
        part, rows = block
        scores = _product(by_group(part), k.astype(q.dtype).swapaxes(2, 3))
        scores = wide(scores).reshape(batch, heads, size, keys) * scale
        position = rows + (keys - queries)
        if mask is not None:
            given = mask if mask.shape[2] in (1, size) else mask.take(rows, 2, mode="clip")
            scores = _only(given, scores) if given.dtype == bool else scores + given
        if segments is not None:
            own = segments.take(position, 1, mode="clip")
            scores = _only(own[:, None, :, None] == segments[:, None, None], scores)
        if causal:
            scores = _only(position[:, None] >= jnp.arange(keys), scores)
        weights = _softmax(scores)
        if stream is not None:
            key, limits = jax.random.fold_in(stream, rows[0]), np.array([0, 1], "float32")
            draws = jax.random.uniform(key, scores.shape, "float32", *limits)
            weights = jnp.where(draws >= dropout, weights / ((1 - dropout) or 1), 0)
        mixed = _product(by_group(weights.astype(q.dtype)), v.astype(q.dtype))
        return mixed.reshape(batch, heads, size, v.shape[3])

    if blocks == 1:
        return attend(k, v, (q, jnp.arange(queries)))
    rows = jnp.arange(blocks * size).reshape(blocks, size)
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, rows.size - queries), (0, 0)))
    parts = jnp.moveaxis(padded.reshape(batch, heads, blocks, size, depth), 2, 0)
    # Widened, since their gradients are sums over the blocks.
    mixed = lax.map(partial(attend, wide(k), wide(v)), (parts, rows))
    return jnp.moveaxis(mixed, 0, 2).reshape(batch, heads, rows.size, v.shape[3])[:, :, :queries]


def _only(allowed: Array, scores: Array) -> Array:
    """A Python float would pass through float64, which a TPU lacks."""
    return jnp.where(allowed, scores, jnp.array(-jnp.inf, scores.dtype))


def _softmax(scores: Array) -> Array:
    """Zeros for a query that sees no key."""
    most = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    blind = jnp.isneginf(most)
    powers = jnp.exp(scores - jnp.where(blind, 0, most))
    return powers * (1 / jnp.where(blind, 1, powers.sum(-1, keepdims=True)))
