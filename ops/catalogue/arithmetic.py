"""Elementwise arithmetic. Inputs broadcast, and their types promote as in PyTorch."""

from __future__ import annotations

from typing import Literal

from pydantic import PositiveFloat

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.activation import relu
from plait.ops.sizes import PositiveSize

_POSITIVE = "uniform(0.5, 2, 3, 4)"
_BOOLEANS = "normal(3, 4) > 0, normal(3, 4) > 0"


@op("math.add", formula="a + b", refs=["torch.add"])
def add(a: Value, b: Value) -> Value:
    """Sum."""
    return a + b


@op("math.sub", formula="a - b", refs=["torch.sub"])
def sub(a: Value, b: Value) -> Value:
    """Difference."""
    return a - b


@op("math.mul", formula="a * b", refs=["torch.mul"])
def mul(a: Value, b: Value) -> Value:
    """Product."""
    return a * b


@op("math.div", formula="a / b", refs=["torch.div"], example=f"normal(3, 4), {_POSITIVE}")
def div(a: Value, b: Value) -> Value:
    """True division."""
    return a / b


@op("math.pow", formula="a ^ b", refs=["torch.pow"], example=f"{_POSITIVE}, normal(3, 4)")
def power(a: Value, b: Value) -> Value:
    """Raises a to the power b, in floating point."""
    return a**b


@op("math.max", formula="max(a, b)", refs=["torch.maximum"])
def maximum(a: Value, b: Value) -> Value:
    """The larger of each pair."""
    return T.maximum(a, b)


@op("math.min", formula="min(a, b)", refs=["torch.minimum"])
def minimum(a: Value, b: Value) -> Value:
    """The smaller of each pair."""
    return T.minimum(a, b)


@op("math.abs", formula="abs(x)", refs=["torch.abs"])
def absolute(x: Value) -> Value:
    """Absolute value."""
    return abs(x)


@op("math.neg", formula="-x", refs=["torch.neg"])
def negative(x: Value) -> Value:
    """Negation."""
    return -x


@op("math.sign", formula="-1, 0 or 1", refs=["torch.sign"])
def sign(x: Value) -> Value:
    """The sign of each element. Its gradient is 0."""
    return T.sign(x)


@op("math.sqrt", formula="sqrt(x)", refs=["torch.sqrt"], example=_POSITIVE)
def sqrt(x: Value) -> Value:
    """Square root."""
    return T.sqrt(x)


@op("math.exp", formula="exp(x)", refs=["torch.exp"])
def exp(x: Value) -> Value:
    """Exponential."""
    return T.exp(x)


@op("math.expm1", formula="exp(x) - 1", refs=["torch.expm1"])
def expm1(x: Value) -> Value:
    """The exponential less one, accurate near 0."""
    return T.expm1(x)


@op("math.log", formula="log(x)", refs=["torch.log"], example=_POSITIVE)
def log(x: Value) -> Value:
    """Natural logarithm."""
    return T.log(x)


@op("math.log1p", formula="log(1 + x)", refs=["torch.log1p"], example=_POSITIVE)
def log1p(x: Value) -> Value:
    """The logarithm of one more than x, accurate near 0."""
    return T.log1p(x)


@op("math.sin", formula="sin(x)", refs=["torch.sin"])
def sin(x: Value) -> Value:
    """Sine."""
    return T.sin(x)


@op("math.cos", formula="cos(x)", refs=["torch.cos"])
def cos(x: Value) -> Value:
    """Cosine."""
    return T.cos(x)


@op(
    "math.equal",
    formula="a == b",
    refs=["torch.eq"],
    example="integers(2, 3, 4), 1",
    differentiable=False,
)
def equal(a: Value, b: Value) -> Value:
    """True where the two are equal."""
    return T.equal(a, b)


@op("math.less", formula="a < b", refs=["torch.lt"], differentiable=False)
def less(a: Value, b: Value) -> Value:
    """True where a is below b."""
    return a < b


@op(
    "math.logical_and",
    formula="a and b",
    refs=["torch.logical_and"],
    example=_BOOLEANS,
    differentiable=False,
)
def logical_and(a: Value, b: Value) -> Value:
    """True where neither is zero."""
    return a.to("bool") & b.to("bool")


@op(
    "math.logical_or",
    formula="a or b",
    refs=["torch.logical_or"],
    example=_BOOLEANS,
    differentiable=False,
)
def logical_or(a: Value, b: Value) -> Value:
    """True where either is not zero."""
    return a.to("bool") | b.to("bool")


@op(
    "math.logical_not",
    formula="not x",
    refs=["torch.logical_not"],
    example="normal(3, 4) > 0",
    differentiable=False,
)
def logical_not(x: Value) -> Value:
    """True where x is zero."""
    return ~x.to("bool")


@op(
    "math.where",
    formula="a if condition, else b",
    refs=["torch.where"],
    example="normal(3, 4) > 0, normal(3, 4), normal(4)",
)
def where(condition: Value, a: Value, b: Value) -> Value:
    """Chooses each element from a or from b."""
    return T.where(condition, a, b)


@op(
    "math.clamp",
    formula="min(max(x, min), max)",
    refs=["torch.clamp"],
    example="normal(3, 4), min=-0.5, max=0.5",
)
def clamp(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    """Keeps values within bounds, either of which may be left out."""
    if min is not None and max is not None and min > max:
        raise InputError(f"min ({min}) must not exceed max ({max})")
    return T.clamp(x, min, max)


@op(
    "math.axpy",
    formula="alpha * x + y",
    refs=["scipy.linalg.blas.daxpy"],
    example="normal(3, 4), normal(3, 4), alpha=2",
)
def axpy(x: Value, y: Value, *, alpha: float = 1.0) -> Value:
    """A scaled sum."""
    return alpha * x + y


@op(
    "math.affine",
    formula="activation(a * x + b), or with out_scale, clamp(round(that / out_scale), -128, 127)",
    refs=["arXiv:1712.05877"],
    example=[
        "normal(2, 3, 4), normal(3), normal(3), axis=1, activation='relu'",
        "normal(3, 4), normal(4), normal(4), out_scale=0.01",
    ],
    numerics="full",
)
def affine(
    x: Value,
    a: Value,
    b: Value,
    *,
    axis: int = -1,
    activation: Literal["none", "relu"] = "none",
    out_scale: PositiveFloat | None = None,
) -> Value:
    """Scales and shifts each channel by a and b [C]. With `out_scale`, the result is int8."""
    y = T.along(a, x, axis, "a") * T.to_float(x) + T.along(b, x, axis, "b")
    y = relu(y) if activation == "relu" else y
    if out_scale is None:
        return y
    T.check(T.equal(y, y), "a * x + b is NaN, which int8 cannot hold")
    return T.clamp(T.round_even(y / out_scale), -128, 127).to("int8")


@op("math.inv_sqrt_dim_scale", formula="x / sqrt(size)", refs=["arXiv:1706.03762"])
def inv_sqrt_dim_scale(x: Value, *, size: PositiveSize | None = None) -> Value:
    """Divides by the square root of `size`, by default the length of the last axis."""
    if size is None:
        T.expect_axes(x, "x", "..., D")
        size = x.shape[-1]
    x = T.to_float(x)
    return x / T.sqrt(T.constant(size)).to(x.dtype)
