"""Tensors in safetensors files, each read when it is needed, and only the part that is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from plait.errors import InputError
from plait.ops.lazy import Box, LazyArray, as_slices
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.formats import Damaged
from plait.pipelines.store.weight_names import base_digest

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
}


@dataclass(frozen=True, eq=False)
class TensorFile:
    """One safetensors file."""

    path: Path
    shared: bool = False
    """Whether it is never changed in place, so that another folder may link to it."""

    @cached_property
    def digest(self) -> str:
        return base_digest(self.path.name) or known_digest(self.path)

    @cached_property
    def header(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Each tensor's shape and the format's code for its type."""
        with self._opened("pread") as file:
            parts = {key: file.get_slice(key) for key in file.offset_keys()}
            return {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()}

    def dtype(self, key: str) -> np.dtype[Any]:
        code = self.header[key][1]
        if code not in _DTYPES:
            raise InputError(f"{key} is quantised to {code}", hint="use the unquantised model")
        if code == "BF16":  # It teaches NumPy the type, and takes a second to import.
            import ml_dtypes  # noqa: F401
        return np.dtype(_DTYPES[code])

    def tensor(self, key: str) -> Stored:
        return Stored.of([Piece(self, key, (0,) * len(self.header[key][0]))])

    def read(self, key: str, box: Box) -> NDArray[Any]:
        """`pread` reads a whole tensor even for a slice. Mapped pages count as memory in use."""
        if tuple(map(len, box)) == self.header[key][0]:
            with self._opened("pread") as file:
                return file.get_tensor(key)
        with self._opened("mmap") as file:
            return file.get_slice(key)[as_slices(box)]

    @contextmanager
    def _opened(self, backend: str) -> Iterator[Any]:
        try:
            with safe_open(self.path, "numpy", backend=backend) as file:
                yield file
        except (SafetensorError, FileNotFoundError) as error:
            cause = f"{self.path} is missing or damaged, or is not a safetensors file ({error})"
            raise Damaged(cause) from None


class Piece(NamedTuple):
    """A block of a tensor, and where in the tensor it starts."""

    file: TensorFile
    key: str
    start: tuple[int, ...]

    @property
    def box(self) -> Box:
        shape = self.file.header[self.key][0]
        return tuple(range(at, at + size) for at, size in zip(self.start, shape, strict=True))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))


@dataclass(frozen=True, eq=False)
class Stored(LazyArray):
    """A tensor in its stored type. Several workers may each have written a piece of it."""

    pieces: Sequence[Piece]

    @staticmethod
    def of(pieces: Sequence[Piece]) -> Stored:
        first, by_axis = pieces[0], zip(*(piece.box for piece in pieces), strict=True)
        shape = tuple(max(run.stop for run in runs) for runs in by_axis)
        if sum(piece.size for piece in pieces) != math.prod(shape):
            raise Damaged(f"{first.file.path.parent} lacks a part of {first.key}")
        return Stored(shape, first.file.dtype(first.key), pieces)

    def read(self, box: Box) -> NDArray[Any]:
        shape = tuple(map(len, box))
        common = {piece: _overlap(piece.box, box) for piece in self.pieces}
        blocks = (
            (part, piece.file.read(piece.key, _counted_from(piece.box, part)))
            for piece, part in common.items()
            if all(part)
        )
        whole = np.empty(shape, self.dtype)
        for part, block in blocks:
            if block.shape == shape:
                return block
            whole[as_slices(_counted_from(box, part))] = block
        return whole


def _overlap(a: Box, b: Box) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def _counted_from(outer: Box, inner: Box) -> Box:
    return tuple(
        range(x.start - origin.start, x.stop - origin.start)
        for origin, x in zip(outer, inner, strict=True)
    )
