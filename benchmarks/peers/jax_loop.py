"""A plain JAX and optax loop, with the update jitted and its buffers donated."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.peers.recipe import BETAS, DECAY, WARMUP, Recipe, Shape


def initial(shape: Shape, vocab: int) -> dict[str, Any]:
    rng, width = np.random.default_rng(0), shape.width

    def matrix(*size: int, std: float = 0.02) -> Array:
        return jnp.asarray(rng.normal(0, std, size), jnp.float32)

    def layer() -> dict[str, Array]:
        small = 0.02 / (2 * shape.layers) ** 0.5
        norms = {"norm1": jnp.ones(width), "norm2": jnp.ones(width)}
        attention = {"qkv": matrix(width, 3 * width), "out": matrix(width, width, std=small)}
        mlp = {"up": matrix(width, 4 * width), "down": matrix(4 * width, width, std=small)}
        return norms | attention | mlp

    tables = {"embed": matrix(vocab, width), "positions": matrix(shape.context, width)}
    return {**tables, "norm": jnp.ones(width), "layers": [layer() for _ in range(shape.layers)]}


def loss_of(weights: dict[str, Any], tokens: Array, labels: Array, heads: int) -> Array:
    norm = partial(jax.nn.standardize, epsilon=1e-5)
    x = weights["embed"][tokens] + weights["positions"]
    for w in weights["layers"]:
        parts = jnp.split(norm(x) * w["norm1"] @ w["qkv"], 3, -1)
        q, k, v = (part.reshape(*tokens.shape, heads, -1) for part in parts)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["out"]
        x += jax.nn.gelu(norm(x) * w["norm2"] @ w["up"], approximate=False) @ w["down"]
    logits = norm(x) * weights["norm"] @ weights["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main() -> None:
    recipe = Recipe()
    lr, weights = recipe.args.lr, initial(recipe.shape, recipe.vocab)
    end = max(recipe.steps, WARMUP + 1)
    schedule = optax.warmup_cosine_decay_schedule(lr / WARMUP, lr, WARMUP, end, lr / 10)
    matrices = jax.tree.map(lambda w: w.ndim > 1, weights)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, *BETAS, weight_decay=DECAY, mask=matrices),
    )

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, tokens: Array, labels: Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, labels, recipe.shape.heads)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, loss

    state = optimizer.init(weights)
    for update in range(1, recipe.steps + 1):
        weights, state, loss = step(weights, state, *recipe.batch())
        if update in (1, recipe.steps) or update % 10 == 0:
            print(f"{update} {float(loss):.4f}")
        if update == 1:
            recipe.first_update_done()
    recipe.last_update_done()


if __name__ == "__main__":
    main()
