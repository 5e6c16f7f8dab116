"""Linear algebra. Leading axes are batch axes, and broadcast."""

from __future__ import annotations

from plait.ops import Value, op
from plait.ops import tensor as T


@op("math.dot", formula="sum a * b", refs=["torch.linalg.vecdot"])
def dot(a: Value, b: Value) -> Value:
    """The inner product over the last axis."""
    T.expect_axes(a, "a", "..., D")
    T.expect_axes(b, "b", "..., D")
    T.expect_shape(b, "b", (*b.shape[:-1], a.shape[-1]))
    return (a * b).sum(-1)


@op(
    "math.outer",
    formula="y[i, j] = a[i] * b[j]",
    refs=["numpy.outer"],
    example="normal(2, 3), normal(4)",
)
def outer(a: Value, b: Value) -> Value:
    """[..., M] and [..., N] to [..., M, N]."""
    return a[..., :, None] * b[..., None, :]


@op(
    "math.matmul",
    formula="a @ b",
    refs=["torch.matmul"],
    example=["normal(2, 3, 4), normal(4, 2)", "normal(4), normal(4, 2)"],
)
def matmul(a: Value, b: Value) -> Value:
    """The matrix product, in floating point."""
    return a @ b
