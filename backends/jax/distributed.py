"""JAX's process group."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from plait.backends.collectives import FrameworkGroup
from plait.backends.jax.backend import JaxBackend, ShardedBackend, split_along, worker_mesh
from plait.backends.jax.internals import broadcast_one_to_all, listen_for_gloo_on, process_allgather
from plait.backends.learner import Learner
from plait.backends.parallel import DataParallelLearner
from plait.backends.process_group import Rendezvous
from plait.backends.traits import Traits
from plait.ops.lazy import Weight
from plait.ops.update import Update


class JaxProcessGroup(FrameworkGroup):
    """It must be joined before any other use of JAX in the process."""

    def __init__(self, traits: Traits, rendezvous: Rendezvous) -> None:
        _join(traits.device, rendezvous)
        super().__init__(JaxBackend(traits), rendezvous)
        mesh = worker_mesh(traits.device)
        self._by_rank = split_along(mesh, 0)
        self._as_rows = jax.jit(partial(jax.tree.map, lambda x: x[None]))
        self._added = jax.jit(
            partial(jax.tree.map, lambda x: x.sum(0, dtype=x.dtype)),
            out_shardings=split_along(mesh, None),
        )
        # The first collective gives the others only 30 seconds, which compiling could exceed.
        self.gather(b"")

    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], *, sharded: bool, **options: bool
    ) -> Learner:
        if sharded:
            return self.sharded_backend().open_learner(update, arrays, **options)
        return DataParallelLearner(self.backend.open_learner(update, arrays, **options), self)

    def sharded_backend(self) -> ShardedBackend:
        return ShardedBackend(self.backend.traits)

    def stacked(self, array: NDArray[Any]) -> NDArray[Any]:
        with self.backend.settings():
            return np.asarray(process_allgather(array))

    def from_rank_zero(self, array: NDArray[Any]) -> NDArray[Any]:
        with self.backend.settings():
            return np.asarray(broadcast_one_to_all(array), array.dtype)

    def sum(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        with self.backend.settings():
            stacked = {
                name: jax.make_array_from_single_device_arrays(
                    (self.size, *row.shape[1:]), self._by_rank, [row]
                )
                for name, row in self._as_rows(dict(arrays)).items()
            }
            return {name: x.addressable_data(0) for name, x in self._added(stacked).items()}


def _join(kind: str, rendezvous: Rendezvous) -> None:
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    host = f"[{rendezvous.host}]" if ":" in rendezvous.host else rendezvous.host
    with rendezvous.listen() as probe:
        own = f"{host}:{probe.getsockname()[1]}"
    address = rendezvous.announce(own)
    jax.distributed.initialize(
        address,
        rendezvous.size,
        rendezvous.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    if kind == "cpu":
        listen_for_gloo_on(rendezvous.host)
