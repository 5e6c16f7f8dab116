"""Arrays that are read or computed on demand, so that no process need hold a whole model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Box: TypeAlias = tuple[range, ...]
"""A run of positions along each axis."""


@dataclass(frozen=True, eq=False)
class LazyArray(ABC):
    """It stands in for a NumPy array. `np.asarray` gives all of it, and slicing gives a part."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def read(self, box: Box) -> NDArray[Any]:
        """The caller must not write to the result."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: slice | tuple[slice, ...]) -> NDArray[Any]:
        given = index if isinstance(index, tuple) else (index,)
        slices = (*given, *[slice(None)] * (len(self.shape) - len(given)))
        box = tuple(range(size)[part] for size, part in zip(self.shape, slices, strict=True))
        assert all(run.step == 1 for run in box), "a lazy array is sliced without a step"
        return self.read(box)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[()], dtype, copy=copy or None)


@dataclass(frozen=True, eq=False)
class Derived(LazyArray):
    """The result of a function, which is called anew for each read."""

    compute: Callable[[], Weight]

    @staticmethod
    def of(weight: Weight) -> Derived:
        return Derived(weight.shape, weight.dtype, lambda: weight)

    def read(self, box: Box) -> NDArray[Any]:
        return np.asarray(self.compute()[as_slices(box)], self.dtype)


Weight: TypeAlias = NDArray[Any] | LazyArray
Weights: TypeAlias = dict[str, Weight]


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(run.start, run.stop) for run in box)


def rows_of(weight: Weight, rows: range) -> Derived:
    """Reading the result reads no other rows."""
    shape = (len(rows), *weight.shape[1:])
    return Derived(shape, weight.dtype, lambda: weight[rows.start : rows.stop])


def widened(weight: Weight) -> NDArray[Any]:
    """All of it, for arithmetic. Half precision becomes float32, which loses nothing."""
    return np.asarray(weight, wide_dtype(weight))


def wide_dtype(weight: Weight) -> np.dtype[Any]:
    return np.dtype("float32") if is_half(weight.dtype.name) else weight.dtype


def is_half(dtype: str) -> bool:
    return dtype in ("bfloat16", "float16")
