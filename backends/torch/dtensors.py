"""Variables that are divided by rows among the workers, as PyTorch's DTensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from plait.backends.interface import Shard
from plait.backends.process_group import ProcessGroup
from plait.backends.torch.backend import TorchBackend
from plait.backends.traits import Traits
from plait.ops.lazy import Weight, rows_of
from plait.ops.types import is_float


class ShardedTorchBackend(TorchBackend):
    """A graph that it runs gathers each variable just for the node that reads it."""

    def __init__(self, traits: Traits, group: ProcessGroup) -> None:
        super().__init__(traits)
        self.group, self.mesh = group, init_device_mesh(self.target.type, (group.size,))
        self.lowerings = {name: _gathering(lowering) for name, lowering in self.lowerings.items()}

    def divides(self, shape: tuple[int, ...], dtype: str) -> bool:
        """Whether it is of floats, and has rows for every worker."""
        if not (shape and is_float(dtype)):
            return False
        return math.ceil(shape[0] / self.group.size) * (self.group.size - 1) < shape[0]

    def own_rows(self, count: int) -> range:
        """As DTensor cuts: the last shard is the short one."""
        each = math.ceil(count / self.group.size)
        return range(count)[self.group.rank * each :][:each]

    def joined(self, rows: Tensor, shape: tuple[int, ...]) -> DTensor:
        """The whole of which these are this worker's rows. It shares their memory."""
        whole = torch.empty(shape, device="meta")
        by_rows = [distributed.Shard(0)]
        return DTensor.from_local(
            rows, self.mesh, by_rows, shape=whole.shape, stride=whole.stride()
        )

    def hold_one(self, weight: Weight, dtype: str) -> Tensor:
        if not self.divides(weight.shape, dtype):
            return super().hold_one(weight, dtype)
        rows = rows_of(weight, self.own_rows(weight.shape[0]))
        return self.joined(super().hold_one(rows, dtype), weight.shape)

    def fetch(self, array: Tensor) -> NDArray[Any]:
        return super().fetch(_whole(array))

    def own_shards(self, array: Tensor) -> list[Shard] | None:
        if not isinstance(array, DTensor):
            return None
        start = (self.own_rows(len(array)).start, *[0] * (array.ndim - 1))
        return [Shard(start, super().fetch(array.to_local()))]


def _gathering(lowering: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(lowering)
    def gathered(*inputs: Any, **attributes: Any) -> Any:
        return lowering(*map(_whole, inputs), **attributes)

    return gathered


def _whole(array: Any) -> Any:
    return array.full_tensor() if isinstance(array, DTensor) else array
