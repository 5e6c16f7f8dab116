"""The grouped matrix product. On the CPU, `lax.ragged_dot` multiplies every row by every matrix."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_EXACT = lax.Precision.HIGHEST


def _tile(x: Array, weights: Array) -> int:
    """Each group wastes part of one tile, so all of them under a quarter of the work."""
    return min(max(len(x) // (4 * len(weights)), 1), 256)


def _sweep(visit: Callable[..., Array], state: Array, groups: Array, tile: int) -> Array:
    """Calls `visit(state, start, count)` on runs of at most `tile` rows that share a group."""
    ends = jnp.searchsorted(groups, groups, side="right")

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, state = carry
        count = jnp.minimum(tile, ends[start] - start)
        return start + count, visit(state, start, count)

    if not len(groups):
        return state
    return lax.while_loop(lambda c: c[0] < len(groups), step, (jnp.zeros((), ends.dtype), state))[1]


def _product(x: Array, weights: Array, groups: Array) -> Array:
    tile = _tile(x, weights)
    padded = jnp.pad(x, ((0, tile), (0, 0)))

    def visit(y: Array, start: Array, count: Array) -> Array:
        # Rows past the run get the wrong matrix here, and the next visit overwrites them.
        rows = lax.dynamic_slice_in_dim(padded, start, tile)
        block = jnp.matmul(rows, weights[groups[start]].T, precision=_EXACT)
        return lax.dynamic_update_slice_in_dim(y, block, start, 0)

    return _sweep(visit, jnp.zeros((len(padded), weights.shape[1]), x.dtype), groups, tile)[:-tile]


def _backward(inputs: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
    x, weights, groups = inputs
    tile = _tile(x, weights)
    padded = [jnp.pad(part, ((0, tile), (0, 0))) for part in (dy, x)]

    def visit(total: Array, start: Array, count: Array) -> Array:
        within = jnp.arange(tile)[:, None] < count
        left, right = (
            jnp.where(within, lax.dynamic_slice_in_dim(p, start, tile), 0) for p in padded
        )
        block = jnp.matmul(left.T, right, precision=_EXACT, preferred_element_type=total.dtype)
        return total.at[groups[start]].add(block)

    zeros = jnp.zeros(weights.shape, jnp.promote_types(weights.dtype, "float32"))
    dw = _sweep(visit, zeros, groups, tile).astype(weights.dtype)
    return _product(dy, weights.swapaxes(1, 2), groups), dw, None


grouped_matmul = jax.custom_vjp(_product)
grouped_matmul.defvjp(lambda *inputs: (_product(*inputs), inputs), _backward)
