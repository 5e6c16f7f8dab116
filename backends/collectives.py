"""Messages of any length between processes, over a framework's gather and broadcast of arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.backends.interface import Backend
from plait.backends.learner import Learner
from plait.backends.process_group import ProcessGroup, Rendezvous
from plait.ops.lazy import Weight
from plait.ops.update import Update


class FrameworkGroup(ProcessGroup, ABC):
    """Several processes. The arrays that they give to one call have one shape."""

    def __init__(self, backend: Backend, rendezvous: Rendezvous) -> None:
        self.backend, self.rank, self.size = backend, rendezvous.rank, rendezvous.size

    @abstractmethod
    def stacked(self, array: NDArray[Any]) -> NDArray[Any]:
        """Every worker's array, by rank."""

    @abstractmethod
    def from_rank_zero(self, array: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], *, sharded: bool, **options: bool
    ) -> Learner:
        """This worker's part of a learner. `options` are those of `Learner`."""

    @abstractmethod
    def sharded_backend(self) -> Backend:
        """One that divides the variables that it holds among the workers."""

    def gather(self, message: bytes) -> list[bytes]:
        lengths = self.stacked(np.array([len(message)], np.int64))[:, 0]
        if not lengths.any():
            return [b""] * self.size
        rows = self.stacked(self._padded(message, int(lengths.max())))
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    def broadcast(self, message: bytes) -> bytes:
        length = int(self.from_rank_zero(np.array([len(message)], np.int64))[0])
        if not length:
            return b""
        return self.from_rank_zero(self._padded(message[:length], length))[:length].tobytes()

    def _padded(self, message: bytes, length: int) -> NDArray[np.uint8]:
        """To one of few lengths, since XLA compiles for each."""
        return np.frombuffer(message.ljust(self.backend.bucket(length)), np.uint8)
