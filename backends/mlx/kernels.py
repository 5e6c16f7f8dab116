"""MLX's fused implementations of composites. `traits` says when each applies."""

from __future__ import annotations

import mlx.core as mx

from plait.backends.interpreter import Lowerings


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, causal: bool, scale: float | None
) -> mx.array:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    mask = "causal" if causal else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


KERNELS: Lowerings = {
    "math.layernorm": mx.fast.layer_norm,
    "math.rmsnorm": mx.fast.rms_norm,
    "attention.sdpa": _attention,
    "attention.gqa": _attention,
}
