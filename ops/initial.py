"""How a parameter starts. The numbers depend on the seed and its name, and on nothing else."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, model_validator

from plait.ops.lazy import Box, LazyArray, as_slices
from plait.ops.schema import Config
from plait.ops.sizes import Size

Constraint: TypeAlias = Literal["positive", "unit"]
_CHUNK = 2**18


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

    def draw(self, size: int, wanted: range, seed: int, name: str) -> Iterator[NDArray[Any]]:
        """Those `wanted` of `size` numbers, in chunks. They do not depend on which are wanted."""
        entropy = [seed, *hashlib.sha256(name.encode()).digest()[:16]]
        normal, uniform = np.random.default_rng(entropy), np.random.default_rng(entropy)
        if self.std and self.bound:  # In the one stream, all the normal numbers come first.
            for start in range(0, size, _CHUNK):
                uniform.normal(size=min(_CHUNK, size - start))
        for start in range(0, wanted.stop, _CHUNK):
            values = np.full(min(_CHUNK, wanted.stop - start), self.value)
            if self.std:
                values += normal.normal(0, self.std, len(values))
            if self.bound:
                values += uniform.uniform(-self.bound, self.bound, len(values))
            yield values[max(wanted.start - start, 0) :]


@dataclass(frozen=True, eq=False)
class Drawn(LazyArray):
    """A variable's first values."""

    init: Init
    constraint: Constraint | None
    seed: int
    name: str

    def read(self, box: Box) -> NDArray[Any]:
        if not (self.init.std or self.init.bound):  # It takes no memory.
            value = self._unconstrained(np.asarray(self.init.value))
            return np.broadcast_to(np.asarray(value, self.dtype), tuple(map(len, box)))
        rows, width = box[0] if box else range(1), math.prod(self.shape[1:])
        wanted = range(rows.start * width, rows.stop * width)
        flat, filled = np.empty(len(wanted), self.dtype), 0
        for values in self.init.draw(math.prod(self.shape), wanted, self.seed, self.name):
            flat[filled : filled + len(values)] = self._unconstrained(values)
            filled += len(values)
        if not box:
            return flat.reshape(())
        return flat.reshape(len(rows), *self.shape[1:])[:, *as_slices(box[1:])]

    def _unconstrained(self, values: NDArray[Any]) -> NDArray[Any]:
        if not self.constraint:
            return values
        return np.log(values if self.constraint == "positive" else values / (1 - values))


ZEROS = Init()
ONES = Init(value=1)
