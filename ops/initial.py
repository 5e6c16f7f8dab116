"""How a parameter starts. The numbers depend on the seed and its name, and on nothing else."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, model_validator

from plait.ops.schema import Config
from plait.ops.sizes import Size


class Init(Config):
    """`value`, plus normal noise of deviation `std`, plus uniform noise within `bound`.

    A bare number in a manifest is a constant start.
    """

    value: float = 0.0
    std: NonNegativeFloat = 0.0
    bound: NonNegativeFloat = 0.0

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, data: object) -> object:
        return {"value": data} if isinstance(data, int | float) else data

    @staticmethod
    def fan_in(size: Size) -> Init:
        """PyTorch's default. A size is symbolic only while checking, when nothing is drawn."""
        return Init(bound=max(size, 1) ** -0.5 if isinstance(size, int) else 1.0)

    def draw(self, shape: tuple[int, ...], seed: int, name: str) -> NDArray[Any]:
        values = np.full(shape, self.value)
        if self.std or self.bound:
            rng = np.random.default_rng([seed, *hashlib.sha256(name.encode()).digest()[:16]])
            if self.std:
                values += rng.normal(0, self.std, shape)
            if self.bound:
                values += rng.uniform(-self.bound, self.bound, shape)
        return values


ZEROS = Init()
ONES = Init(value=1)
