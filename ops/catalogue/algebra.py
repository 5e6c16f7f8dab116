"""Linear algebra. Leading axes are batch axes, and broadcast."""

from __future__ import annotations

from pydantic import NonNegativeFloat

from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.primitives.control import Values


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


@op(
    "math.cholesky",
    formula="L @ L.T = A + jitter * I",
    refs=["torch.linalg.cholesky"],
    example="positive_definite(2, 3), jitter=0.1",
    numerics="full",
)
def cholesky(A: Value, *, jitter: NonNegativeFloat = 0.0) -> Value:
    """The lower factor of a symmetric positive definite matrix. Any other is an error."""
    T.expect_axes(A, "A", "..., N, N")
    rows = T.arange(A.shape[-1])
    A = T.to_float(A)
    A = T.where(T.eye(A.shape[-1]), A + jitter, A)
    diagonal = T.take_along(A, rows[:, None])
    lopsided = (A - A.swap()) ** 2 > 1e-6 * abs(diagonal * diagonal.swap())
    T.check(~lopsided, "A must be symmetric")

    def eliminate(carry: Values, index: Values) -> tuple[Values, Values]:
        (rest,), (j,) = carry, index
        column = T.take(rest, j, -1)
        pivot = T.take(column, j, -1)[..., None]
        T.check(pivot > 0, "A must be positive definite, and its pivot {} is not above 0", j)
        column = T.where(rows >= j, column, 0) / T.sqrt(pivot)
        return (rest - outer(column, column),), (column,)

    # Reading both triangles makes the gradient symmetric, as PyTorch's is.
    _, (columns,) = T.scan(eliminate, [(A + A.swap()) / 2], [rows])
    return T.move_axis(columns, 0, -1)
