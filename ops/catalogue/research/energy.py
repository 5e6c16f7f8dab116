"""Energy-based models, at the inverse temperature beta."""

from __future__ import annotations

import math

from pydantic import NonNegativeFloat, PositiveFloat

from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.probability import logsumexp, softmax
from plait.ops.catalogue.research.conventions import agree, batched, unless_scalar

_LECUN = ["LeCun et al. (2006), A Tutorial on Energy-Based Learning"]


@op(
    "block.energy.boltzmann_distribution",
    formula="softmax(-beta * energies)",
    refs=_LECUN,
    example="normal(2, 4), beta=2",
    numerics="full",
)
def boltzmann_distribution(energies: Value, *, beta: PositiveFloat = 1.0) -> Value:
    """The probability of each state, from energies [..., N]."""
    T.expect_axes(energies, "energies", "..., N")
    return softmax(-beta * energies)


@op(
    "block.energy.free_energy",
    formula="-logsumexp(-beta * energies) / beta",
    refs=_LECUN,
    example="normal(2, 4), beta=2",
    numerics="full",
)
def free_energy(energies: Value, *, beta: PositiveFloat = 1.0) -> Value:
    """A soft minimum of energies [..., N]: their mean less the entropy over beta."""
    T.expect_axes(energies, "energies", "..., N")
    return -logsumexp(-beta * energies) / beta


@op(
    "block.energy.langevin_step",
    formula="x - step / 2 * beta * gradient + sqrt(step) * noise",
    refs=["Roberts and Tweedie (1996), doi:10.2307/3318418"],
    example=["normal(2, 3), normal(2, 3), normal(2, 3), step=0.1", "normal(2, 3), normal(2, 3)"],
    numerics="full",
)
def langevin_step(
    x: Value,
    gradient: Value,
    noise: Value | None = None,
    *,
    step: PositiveFloat = 0.01,
    beta: PositiveFloat = 1.0,
) -> Value:
    """One unadjusted Langevin step, given the energy's gradient at x. Noise is standard normal."""
    vector = "..., D"
    batch = agree(x=(x, vector), gradient=(gradient, vector), noise=(unless_scalar(noise), vector))
    drifted = batched(x - step / 2 * beta * gradient, batch, 1)
    noise = T.normal(drifted.shape, drifted.dtype) if noise is None else noise
    return drifted + math.sqrt(step) * noise


@op(
    "block.energy.contrastive_phase",
    formula="positive_weight * positive - negative_weight * negative",
    refs=["Hinton (2002), doi:10.1162/089976602760128018"],
    example="normal(4), normal(4), negative_weight=0.5",
)
def contrastive_phase(
    positive: Value,
    negative: Value,
    *,
    positive_weight: NonNegativeFloat = 1.0,
    negative_weight: NonNegativeFloat = 1.0,
) -> Value:
    """The contrastive loss of each sample, from the energies of data and of detached samples."""
    agree(positive=(positive, "..."), negative=(negative, "..."))
    return positive_weight * positive - negative_weight * negative
