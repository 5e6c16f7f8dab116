"""What MLX lacks, and which composites it has kernels for. `kernels` implements them."""

from __future__ import annotations

from plait.backends.traits import Traits

# Apple's GPUs have no doubles, and on the host MLX computes their exp and sin in float32.
_MISSING = dict.fromkeys(
    ("float64", "complex128"), "use float32 (train.precision=fp32), or the cpu or xla backend"
)


def mlx_traits() -> Traits:
    return Traits("metal", missing_dtypes=_MISSING, eager_only=("while",))
