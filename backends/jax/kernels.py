"""JAX's implementations of composites. `traits` says when each applies."""

from __future__ import annotations

from plait.backends.interpreter import Lowerings
from plait.backends.jax.attention import attention
from plait.backends.jax.head import linear_cross_entropy
from plait.backends.jax.primitives import PRIMITIVES

KERNELS: Lowerings = {
    "attention.sdpa": attention,
    "attention.gqa": attention,
    "train.loss.linear_cross_entropy": linear_cross_entropy,
}
LOWERINGS: Lowerings = {**PRIMITIVES, **KERNELS}
