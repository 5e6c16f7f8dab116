"""All that Plait takes from JAX's private modules, for which JAX is pinned to one version."""

from __future__ import annotations

from functools import partial

from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils
from jaxlib import _jax

process_allgather = multihost_utils.process_allgather
broadcast_one_to_all = multihost_utils.broadcast_one_to_all


def listen_for_gloo_on(host: str) -> None:
    """JAX has no option for this, and would take the address of the machine's host name."""
    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    factory = partial(xla_bridge.make_cpu_client, collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
