"""PyTorch's process group, on gloo or NCCL."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from plait.backends.collectives import FrameworkGroup
from plait.backends.learner import Learner
from plait.backends.parallel import DataParallelLearner
from plait.backends.process_group import Rendezvous
from plait.backends.torch.backend import TorchBackend
from plait.backends.torch.dtensors import ShardedTorchBackend
from plait.backends.torch.replicated import ReplicatedLearner
from plait.backends.torch.sharded import ShardedLearner
from plait.backends.traits import Traits
from plait.ops.lazy import Weight
from plait.ops.update import Update

_BUCKET_BYTES = 64 * 2**20


class TorchProcessGroup(FrameworkGroup):
    """Uses the default group if there is one already, as Ray Train makes one for NCCL."""

    def __init__(self, traits: Traits, rendezvous: Rendezvous) -> None:
        super().__init__(TorchBackend(traits), rendezvous)
        if not dist.is_initialized():
            _join_on_gloo(rendezvous)

    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], *, sharded: bool, **options: bool
    ) -> Learner:
        learner: ReplicatedLearner | ShardedLearner
        if sharded:
            learner = ShardedLearner(self.sharded_backend(), update, arrays, **options)
        else:
            learner = ReplicatedLearner(self.backend, update, arrays, **options)
        return DataParallelLearner(learner, self, learner.summed)

    def sharded_backend(self) -> ShardedTorchBackend:
        return ShardedTorchBackend(self.backend.traits, self)

    def stacked(self, array: NDArray[Any]) -> NDArray[Any]:
        own = self.backend.place(array)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return self.backend.fetch(torch.stack(parts))

    def from_rank_zero(self, array: NDArray[Any]) -> NDArray[Any]:
        dist.broadcast(tensor := self.backend.place(array), src=0)
        return self.backend.fetch(tensor)

    def sum(self, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for names in _buckets(arrays):
            flat = torch.cat([arrays[name].reshape(-1) for name in names])
            dist.all_reduce(flat)
            parts = flat.split([arrays[name].numel() for name in names])
            sums |= {n: part.view(arrays[n].shape) for n, part in zip(names, parts, strict=True)}
        return sums


def _buckets(arrays: Mapping[str, Tensor]) -> list[list[str]]:
    """Few messages, each of one type and of bounded size."""
    buckets: dict[tuple[torch.dtype, int], list[str]] = {}
    offset = 0
    for name, array in arrays.items():
        buckets.setdefault((array.dtype, offset // _BUCKET_BYTES), []).append(name)
        offset += array.nbytes
    return list(buckets.values())


def _join_on_gloo(rendezvous: Rendezvous) -> None:
    """Left to themselves, the store listens on every address, and gloo on the host name's."""
    import psutil

    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == rendezvous.host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    listener = rendezvous.listen() if rendezvous.rank == 0 else None
    own = f"{rendezvous.host}:{listener.getsockname()[1]}" if listener else ""
    host, _, port = rendezvous.announce(own).rpartition(":")
    store = dist.TCPStore(
        host,
        int(port),
        rendezvous.size,
        is_master=listener is not None,
        timeout=timedelta(minutes=5),
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group("gloo", store=store, rank=rendezvous.rank, world_size=rendezvous.size)
