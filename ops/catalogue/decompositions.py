"""Matrix factorisations, as loops over columns, so that every backend has their gradients."""

from __future__ import annotations

from pydantic import NonNegativeFloat

from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.primitives.control import Values

# Looser than any rounding, and tight enough to catch a matrix that was never meant to be symmetric.
_ASYMMETRY = 1e-3


def epsilon(x: Value) -> float:
    """The spacing of x's floats at 1."""
    return 2.0**-52 if x.dtype == "float64" else 2.0**-23


def diagonal(matrix: Value) -> Value:
    return T.take_along(matrix, T.arange(matrix.shape[-1])[:, None])[..., 0]


def lower_factor(matrix: Value, name: str) -> Value:
    """The Cholesky factor of the input called `name`, by one rank-one update for each column."""
    T.expect_axes(matrix, name, "..., N, N")
    matrix = T.to_float(matrix)
    positions = T.arange(matrix.shape[-1])
    scale = T.sqrt(abs(diagonal(matrix)))
    allowed = _ASYMMETRY * scale[..., None] * scale[..., None, :]
    symmetric = abs(matrix - matrix.swap()) <= allowed
    T.check(symmetric, f"{name} must be finite, symmetric and positive definite")

    def eliminate(carry: Values, step: Values) -> tuple[Values, Values]:
        (rest,), (j,) = carry, step
        column = T.take(rest, j, -1)
        pivot = T.take(column, j, -1)[..., None]
        column = T.where(positions >= j, column, 0) / T.sqrt(pivot)
        return (rest - column[..., None] * column[..., None, :],), (column,)

    # Averaging the two triangles makes the gradient symmetric, as PyTorch's is.
    _, (columns,) = T.scan(eliminate, [(matrix + matrix.swap()) / 2], [positions])
    factor = T.move_axis(columns, 0, -1)
    # A pivot within rounding of 0 is that of a singular matrix, whichever sign it came out with.
    definite = diagonal(factor) > scale * (2 * epsilon(matrix)) ** 0.5
    T.check(definite, f"{name} must be positive definite")
    return factor


@op(
    "math.cholesky",
    formula="lower triangular L with L @ L.T = A + jitter * I",
    refs=["torch.linalg.cholesky"],
    example=["positive_definite(3)", "positive_definite(2, 2), jitter=0.1"],
    numerics="full",
)
def cholesky(A: Value, *, jitter: NonNegativeFloat = 0.0) -> Value:
    """The lower factor of A [..., N, N], which must be symmetric and positive definite."""
    T.expect_axes(A, "A", "..., N, N")
    return lower_factor(T.where(T.eye(A.shape[-1]), A + jitter, A), "A")


def upper_factor(matrix: Value, floor: Value, problem: str) -> Value:
    """The first D rows of R in `matrix = Q @ R`, for a matrix [..., n, C] and a floor [..., D].

    Modified Gram-Schmidt does not square the condition number as `matrix.T @ matrix` would. It is
    the error `problem` if what a column adds to those before it is no longer than its floor.
    """
    count = floor.shape[-1]

    def project(carry: Values, step: Values) -> tuple[Values, Values]:
        (rest,), (j,) = carry, step
        column = T.take(rest, j, -1)[..., None]
        direction = column / T.sqrt((column**2).sum(-2, keepdim=True))
        row = T.where(T.arange(matrix.shape[-1]) >= j, (direction * rest).sum(-2), 0)
        return (rest - direction * row[..., None, :],), (row,)

    _, (rows,) = T.scan(project, [matrix], [T.arange(count)])
    factor = T.move_axis(rows, 0, -2)
    T.check(diagonal(T.narrow(factor, -1, 0, count)) > floor, problem)
    return factor


def rounding_floor(matrix: Value) -> Value:
    """For each column of [..., n, D], a length below which what is left of it is rounding."""
    return 32 * epsilon(matrix) * T.sqrt((T.stop_gradient(matrix) ** 2).sum(-2))
