"""JAX's implementations of composites. `traits` says when each applies."""

from __future__ import annotations

from plait.backends.interpreter import Lowerings
from plait.backends.jax.primitives import PRIMITIVES

KERNELS: Lowerings = {}
LOWERINGS: Lowerings = {**PRIMITIVES, **KERNELS}
