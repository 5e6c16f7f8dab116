"""Quantum hydrodynamics: Madelung's form of the Schrödinger equation, on a uniform grid."""

from __future__ import annotations

import math

from pydantic import PositiveFloat

from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.research.conventions import agree, check_non_negative, unless_scalar
from plait.ops.catalogue.research.stencil import (
    Boundary,
    GridAxes,
    Order,
    Spacing,
    Spacings,
    divergence1d,
    laplacian,
    neighbours,
)
from plait.ops.types import is_complex

_BOHM = ["Bohm (1952), doi:10.1103/PhysRev.85.166"]


@op(
    "quantum.potential",
    formula="-hbar^2 / (2 mass) * laplacian(R) / R, with R = sqrt(max(density, floor))",
    refs=_BOHM,
    example="uniform(0.5, 1, 2, 5), mass=2",
    numerics="full",
)
def potential(
    density: Value,
    *,
    ndim: GridAxes = 1,
    order: Order = 2,
    floor: PositiveFloat = 1e-12,
    spacing: Spacings = 1.0,
    boundary: Boundary = "periodic",
    hbar: PositiveFloat = 1.0,
    mass: PositiveFloat = 1.0,
) -> Value:
    """Bohm's quantum potential of a density over the last `ndim` axes."""
    check_non_negative(density, "density")
    amplitude = T.sqrt(T.clamp(density, floor))
    curvature = laplacian(amplitude, ndim=ndim, order=order, spacing=spacing, boundary=boundary)
    return -(hbar**2) / (2 * mass) * curvature / amplitude


@op(
    "quantum.bohmian_velocity",
    formula="hbar / mass * (d[i] + d[i-1]) / (2 h), with d[i] = phase[i+1] - phase[i]",
    refs=_BOHM,
    example=["uniform(-3, 3, 2, 5)", "(normal(5) + 1j * normal(5)).astype('complex64')"],
    numerics="full",
)
def bohmian_velocity(
    phase: Value,
    *,
    wrap: bool = True,
    spacing: Spacing = 1.0,
    boundary: Boundary = "periodic",
    hbar: PositiveFloat = 1.0,
    mass: PositiveFloat = 1.0,
) -> Value:
    """The velocity of a phase in radians [..., N], or of a complex wave function.

    With `wrap`, each difference of phase is brought into (-pi, pi].
    """
    T.expect_axes(phase, "phase", "..., N")
    if is_complex(phase.dtype):
        # At a node of the wave the phase is taken as 0, and passes no gradient.
        wave = T.where(T.equal(phase, 0), 1, phase)
        phase = T.atan2(T.imag(wave), T.real(wave))
    phase = T.to_float(phase)
    before, after = neighbours(phase, -1, 1, boundary)
    steps = [after - phase, phase - before]
    if wrap:
        steps = [d + math.tau * T.floor((math.pi - d) / math.tau) for d in steps]
    return hbar / mass * (steps[0] + steps[1]) / (2 * spacing)


@op(
    "quantum.madelung_continuity",
    formula="density_rate + divergence1d(density * velocity)",
    refs=["Madelung (1927), doi:10.1007/BF01400372"],
    example="uniform(0.5, 1, 2, 5), normal(2, 5), normal(2, 5)",
    numerics="full",
)
def madelung_continuity(
    density: Value,
    velocity: Value,
    density_rate: Value | None = None,
    *,
    spacing: Spacing = 1.0,
    boundary: Boundary = "periodic",
    hbar: PositiveFloat = 1.0,
    mass: PositiveFloat = 1.0,
) -> Value:
    """The residual of the continuity equation, which is 0 where probability is conserved.

    hbar and mass are in the velocity already. They are taken so that the family shares one config.
    """
    agree(
        density=(density, "..., N"),
        velocity=(unless_scalar(velocity), "..., N"),
        density_rate=(unless_scalar(density_rate), "..., N"),
    )
    outflow = divergence1d(density * velocity, spacing=spacing, boundary=boundary)
    return outflow if density_rate is None else density_rate + outflow
