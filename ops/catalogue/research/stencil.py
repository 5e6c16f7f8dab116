"""Finite differences on uniform grids. `boundary` supplies the values beyond the grid."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.sizes import show
from plait.ops.types import axis

Boundary = Literal["periodic", "zero", "edge"]
Order = Literal[2, 4]
GridAxes = Annotated[int, Field(ge=1, le=3)]
_Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_ALSO_H = Field(validation_alias=AliasChoices("spacing", "h"))
Spacing = Annotated[_Length, _ALSO_H]
Spacings = Annotated[_Length | tuple[_Length, ...], _ALSO_H]

_REFS = ["Fornberg (1988), doi:10.1090/S0025-5718-1988-0935077-0"]


def neighbours(u: Value, dim: int, reach: int, boundary: Boundary) -> tuple[Value, Value]:
    """u[i - reach] and u[i + reach] along `dim`."""
    size = u.shape[axis(dim, u.ndim)]
    if size == 0:
        return u, u
    if boundary == "zero":
        wide = T.pad(u, dim, reach, reach)
    else:
        index = T.arange(size + 2 * reach) - reach
        wide = T.take(
            u, index % size if boundary == "periodic" else T.clamp(index, 0, size - 1), dim
        )
    return T.narrow(wide, dim, 0, size), T.narrow(wide, dim, 2 * reach, size)


def _second_difference(u: Value, dim: int, reach: int, boundary: Boundary) -> Value:
    before, after = neighbours(u, dim, reach, boundary)
    return (before - u) + (after - u)  # In this order, a large constant in u cancels exactly.


@op(
    "stencil.laplacian",
    formula="sum over grid axes of (u[i-1] - 2 u[i] + u[i+1]) / h^2, or its fourth-order form",
    refs=_REFS,
    example=["normal(2, 5)", "normal(3, 4), ndim=2, order=4, spacing=[0.5, 2], boundary='edge'"],
    numerics="full",
)
def laplacian(
    u: Value,
    *,
    ndim: GridAxes = 1,
    order: Order = 2,
    spacing: Spacings = 1.0,
    boundary: Boundary = "periodic",
) -> Value:
    """The Laplacian over the last `ndim` axes. `spacing` (or `h`) may be one for each of them."""
    spacings = spacing if isinstance(spacing, tuple) else (spacing,) * ndim
    if len(spacings) != ndim:
        raise InputError(f"spacing has {len(spacings)} entries, but ndim is {ndim}")
    if u.ndim < ndim:
        raise InputError(f"u is {show(u.shape)}, which has fewer axes than ndim = {ndim}")
    u, terms = T.to_float(u), []
    for dim, h in enumerate(spacings, -ndim):
        curvature = _second_difference(u, dim, 1, boundary)
        if order == 4:
            curvature = (16 * curvature - _second_difference(u, dim, 2, boundary)) / 12
        terms.append(curvature / h**2)
    return sum(terms[1:], terms[0])


@op(
    "stencil.grad1d",
    formula="(u[i+1] - u[i-1]) / (2 h)",
    refs=_REFS,
    example=["normal(2, 5), spacing=0.5", "normal(4, 2), dim=0, boundary='zero'"],
    numerics="full",
)
def grad1d(
    u: Value, *, dim: int = -1, spacing: Spacing = 1.0, boundary: Boundary = "periodic"
) -> Value:
    """The central difference along one axis, with the grid's `spacing` (or `h`)."""
    before, after = neighbours(T.to_float(u), dim, 1, boundary)
    return (after - before) / (2 * spacing)


@op("stencil.divergence1d", formula="(J[i+1] - J[i-1]) / (2 h)", refs=_REFS)
def divergence1d(
    flux: Value, *, dim: int = -1, spacing: Spacing = 1.0, boundary: Boundary = "periodic"
) -> Value:
    """The divergence of a flux along one axis: when periodic, minus the adjoint of grad1d."""
    return grad1d(flux, dim=dim, spacing=spacing, boundary=boundary)
