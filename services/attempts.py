"""One try at running a step on Ray, and the ways in which it can end."""

from __future__ import annotations

from dataclasses import dataclass

from plait.errors import PlaitError
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.store import Record
from plait.services.resources import Amounts


@dataclass(frozen=True)
class Attempt:
    """A task, and what it asks the cluster for this time."""

    task: Task
    concurrent_steps: int
    request: Amounts
    """For each worker."""
    cpus: float
    """The first attempt's. It keeps as many threads on fewer, since they decide how sums round."""
    deaths: int = 0
    id: str = ""
    """Given as it starts."""
    avoids: frozenset[str] = frozenset()
    """The nodes that cannot run it, or that are kept for another launch."""
    nodes: frozenset[str] = frozenset()
    """Those on which its workers have begun."""

    @property
    def selector(self) -> dict[str, str]:
        """For Ray. It names the nodes to avoid, so that one that is yet to come passes."""
        return {"ray.io/node-id": f"!in({','.join(sorted(self.avoids))})"} if self.avoids else {}

    @property
    def key(self) -> str:
        return self.task.key.digest

    @property
    def workers(self) -> int:
        return self.task.planned.step.team_size()

    @property
    def need(self) -> dict[str, float]:
        """Of all its workers together."""
        return {name: self.workers * amount for name, amount in self.request.items() if amount}


@dataclass(frozen=True)
class WorkerDied:
    """A worker or its node died, and any others have been stopped."""

    cause: str


class NoRoom:
    """The cluster had no room for all the workers at once, and none was started."""


class UnfitNode(PlaitError):
    """A step came to a node that cannot run it, and that had joined too late to be asked."""

    node: str


Outcome = Record | PlaitError | WorkerDied | NoRoom
