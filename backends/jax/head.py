"""The output head and its cross-entropy, for one chunk of rows at a time.

Where the losses are only summed, each chunk's gradients are made with its loss, so no logit is
computed twice. Otherwise the backward pass goes through the chunks again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from plait.backends.jax.primitives import PRIMITIVES, wide
from plait.backends.jax.traits import head_chunks

Named: TypeAlias = dict[str, Array]
Score: TypeAlias = Callable[[Named, Named], tuple[Array, Array]]
"""From the weights and a chunk to its rows' losses and predictions."""


def linear_cross_entropy(
    x: Array,
    weight: Array,
    target: Array,
    bias: Array | None,
    low: Array | None,
    low_weight: Array | None,
    *,
    ignore_index: int,
    label_smoothing: float,
    predicts: bool,
    summed: bool = False,
) -> list[Array]:
    count, size = map(int, head_chunks(target.size, len(weight)))

    def in_chunks(array: Array, fill: int = 0) -> Array:
        """A chunk takes every `count`th row, so that each device has its share of it."""
        rest = array.shape[target.ndim :]
        margins = [(0, count * size - target.size), *[(0, 0)] * len(rest)]
        rows = jnp.pad(array.reshape(target.size, *rest), margins, constant_values=fill)
        return rows.reshape(size, count, *rest).swapaxes(0, 1)

    weights = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    chunks = {"x": in_chunks(x), "target": in_chunks(target, ignore_index)}
    if low is not None and low_weight is not None:
        weights["low_weight"], chunks["low"] = low_weight, in_chunks(low)
    score = partial(_score, ignore_index=ignore_index, smoothing=label_smoothing)
    found = (_summed(score, ignore_index) if summed else partial(_each, score))(weights, chunks)
    return [y.T.ravel()[: target.size].reshape(target.shape) for y in found[: 1 + predicts]]


def _score(
    weights: Named, chunk: Named, *, ignore_index: int, smoothing: float
) -> tuple[Array, Array]:
    add, matmul = PRIMITIVES["add"], PRIMITIVES["matmul"]
    x, target = chunk["x"], chunk["target"]
    narrow = {name: array.astype(x.dtype) for name, array in weights.items()}
    logits = matmul(x, narrow["weight"].T)
    if "bias" in narrow:
        logits = add(logits, narrow["bias"])
    if "low" in chunk:
        logits = logits + matmul(chunk["low"].astype(x.dtype), narrow["low_weight"].T)
    logits = wide(logits)
    shifted = logits - lax.stop_gradient(logits).max(-1, keepdims=True)
    # By a mask, since the gradient of a lookup would be another array as large as the logits.
    expected = jnp.where(jnp.arange(shifted.shape[1]) == target[:, None], shifted, 0).sum(-1)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * shifted.mean(-1)
    losses = jnp.log(jnp.exp(shifted).sum(-1)) - expected
    return jnp.where(target == ignore_index, 0, losses), logits.argmax(-1)


def _each(score: Score, weights: Named, chunks: Named) -> Any:
    return lax.map(partial(jax.checkpoint(score, prevent_cse=False), weights), chunks)


def _summed(score: Score, ignore_index: int) -> Callable[[Named, Named], Any]:
    def forward(*given: Any) -> Any:
        weights, chunks = ({name: x.value for name, x in each.items()} for each in given)
        trained, moving = ([name for name, x in each.items() if x.perturbed] for each in given)

        def step(totals: Named, chunk: Named) -> Any:
            def loss(own: Named, rows: Named) -> Any:
                found = score(weights | own, chunk | rows)
                return found[0].sum(), found

            leaves = {n: weights[n] for n in trained}, {n: chunk[n] for n in moving}
            (own, rows), found = jax.grad(loss, (0, 1), has_aux=True)(*leaves)
            return jax.tree.map(jnp.add, totals, own), (found, rows)

        zeros = {name: jnp.zeros_like(wide(weights[name])) for name in trained}
        totals, (found, rows) = lax.scan(step, zeros, chunks)
        totals = {name: total.astype(weights[name].dtype) for name, total in totals.items()}
        gradients = dict.fromkeys(weights) | totals, dict.fromkeys(chunks) | rows
        return found, (gradients, chunks["target"] != ignore_index)

    def backward(kept: Any, upstream: Any) -> Any:
        gradients, counted = kept
        # Every counted row has the same upstream gradient.
        scale = upstream[0].ravel()[counted.argmax()]
        return jax.tree.map(lambda g: (g * scale).astype(g.dtype), gradients)

    function = jax.custom_vjp(partial(_each, score))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
