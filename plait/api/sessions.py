"""Keeps Ray, and its warm workers, from one launch to the next."""

from __future__ import annotations

import atexit
from contextlib import ExitStack

from plait.ops.schema import validate
from plait.pipelines.planning.manifest import Cluster
from plait.services.cluster import connected


def session(*, cpus: int | None = None, address: str | None = None) -> ExitStack:
    """Start a private Ray, or join one, for all launches until it is closed.

    Use it in a `with` block or, across a notebook's cells, call its `close()` in the end.
    """
    stack = ExitStack()
    stack.enter_context(connected(validate(Cluster, {"cpus": cpus, "address": address})))
    stack.callback(atexit.unregister, stack.close)
    atexit.register(stack.close)
    return stack
