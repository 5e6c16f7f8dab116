"""Reductions over one axis, several, or by default all of them."""

from __future__ import annotations

from plait.ops import Value, op
from plait.ops import tensor as T

Dims = int | tuple[int, ...] | None
_EXAMPLES = ("normal(3, 4)", "normal(2, 3, 4), dim=[0, -1], keepdim=True")


@op("reduce.sum", formula="sum x", refs=["torch.sum"], example=_EXAMPLES, numerics="full")
def total(x: Value, *, dim: Dims = None, keepdim: bool = False) -> Value:
    """Sum. Booleans and integers are added as int64."""
    return x.sum(dim, keepdim)


@op("reduce.mean", formula="sum x / count", refs=["torch.mean"], example=_EXAMPLES, numerics="full")
def mean(x: Value, *, dim: Dims = None, keepdim: bool = False) -> Value:
    """Arithmetic mean."""
    return x.mean(dim, keepdim)


@op("reduce.prod", formula="prod x", refs=["torch.prod"], example=_EXAMPLES, numerics="full")
def product(x: Value, *, dim: Dims = None, keepdim: bool = False) -> Value:
    """Product."""
    return T.reduce_prod(x, dim, keepdim)


@op("reduce.min", formula="min x", refs=["torch.amin"], example=_EXAMPLES)
def smallest(x: Value, *, dim: Dims = None, keepdim: bool = False) -> Value:
    """The smallest element. Ties share the gradient."""
    return x.min(dim, keepdim)


@op("reduce.max", formula="max x", refs=["torch.amax"], example=_EXAMPLES)
def largest(x: Value, *, dim: Dims = None, keepdim: bool = False) -> Value:
    """The largest element. Ties share the gradient."""
    return x.max(dim, keepdim)


@op(
    "reduce.l1_norm",
    formula="sum abs(x)",
    refs=["torch.linalg.vector_norm"],
    example=_EXAMPLES,
    numerics="full",
)
def l1_norm(x: Value, *, dim: Dims = None, keepdim: bool = False) -> Value:
    """The sum of magnitudes."""
    return abs(x).sum(dim, keepdim)


@op("reduce.argmax", formula="argmax x", refs=["torch.argmax"], differentiable=False)
def argmax(x: Value, *, dim: int = -1) -> Value:
    """The index of the largest element along an axis, the lowest on ties."""
    return T.argmax(x, dim)


@op("math.cumsum", formula="y[i] = sum of x[j] for j <= i", refs=["torch.cumsum"], numerics="full")
def cumsum(x: Value, *, dim: int = -1) -> Value:
    """Running totals along an axis."""
    return T.cumsum(x, dim)
