"""Which of a cluster's nodes can run each step.

Resources do not tell: to Ray a Mac's GPU and a CUDA card are both `GPU`, and it knows nothing of
what is installed. So each node is asked, and those that cannot run a step are selected against.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import ray

from plait.backends.choice import BackendChoice
from plait.backends.selection import require
from plait.errors import InputError
from plait.pipelines.planning.plan import PlannedStep
from plait.pipelines.planning.versions import libraries_of
from plait.services import ray_internals
from plait.services.attempts import UnfitNode
from plait.services.resources import Amounts, refuse_impossible
from plait.services.versions import differences, library_versions

_MOST_NODES = 4096


class Node(NamedTuple):
    """A live node, with the resources that it has when it is idle."""

    id: str
    address: str
    resources: Amounts

    @staticmethod
    def here() -> Node:
        return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), {})

    def __str__(self) -> str:
        return f"node {self.id[:8]} at {self.address}"


@dataclass(frozen=True)
class StepNeeds:
    """The software that a step needs on its node."""

    backend: BackendChoice | None
    libraries: tuple[tuple[str, str], ...]
    """The driver's versions, which are in the step's key."""

    @staticmethod
    def of(planned: PlannedStep) -> StepNeeds:
        backend = planned.setting.backend if planned.step.uses_backend else None
        return StepNeeds(backend, tuple(library_versions(libraries_of(planned)).items()))

    def fault(self) -> str | None:
        """Why the node that this is called on will not do, with its name."""
        cause = self._cause()
        return cause and f"{Node.here()}, where {cause}"

    def verify(self) -> None:
        if fault := self.fault():
            error = UnfitNode(fault)
            error.node = Node.here().id
            raise error

    def _cause(self) -> str | None:
        if self.backend:
            try:
                require(self.backend)
            except InputError as refusal:
                return refusal.message
        wanted = dict(self.libraries)
        installed = library_versions(wanted)
        if absent := wanted.keys() - installed.keys():
            return f"{min(absent)} is not installed"
        found = differences(installed, wanted, "the driver")
        return f"there is {found}" if found else None


class Placement:
    """What a launch knows of the nodes. `refresh` looks at the cluster again."""

    def __init__(self, *, private: bool) -> None:
        self.private = private
        self._faults: dict[StepNeeds, dict[str, str]] = defaultdict(dict)
        """By the ids of the nodes that have one."""
        self.refresh()

    def refresh(self) -> None:
        self.draining = set() if self.private else ray_internals.draining_nodes()
        alive = [node for node in ray.nodes() if node["Alive"]]
        staying = (node for node in alive if node["NodeID"] not in self.draining)
        self.nodes = [Node(n["NodeID"], n["NodeManagerAddress"], n["Resources"]) for n in staying]
        groups = Counter(node["Labels"].get("ray.io/node-group") for node in alive)
        self.to_come = [] if self.private else list(_nodes_to_come(groups))

    def rule_out(self, planned: PlannedStep, node: str, fault: str) -> None:
        self._faults[StepNeeds.of(planned)][node] = fault

    def nodes_for(self, planned: PlannedStep) -> list[Node]:
        unfit = self._unfit(planned)
        return [node for node in self.nodes if node.id not in unfit]

    def resources_for(self, planned: PlannedStep) -> list[Amounts]:
        return [node.resources for node in self.nodes_for(planned)]

    def unfit_for(self, planned: PlannedStep) -> frozenset[str]:
        return frozenset(self._unfit(planned))

    def refuse_impossible(self, planned: PlannedStep) -> None:
        refuse_impossible(planned, [*(node.resources for node in self.nodes), *self.to_come])
        try:
            refuse_impossible(planned, [*self.resources_for(planned), *self.to_come])
        except InputError:
            raise InputError(
                "too few of the nodes that have its resources can run it",
                place=planned.place,
                hint="\n  ".join(f"not {fault}" for fault in self._unfit(planned).values()),
            ) from None

    def _unfit(self, planned: PlannedStep) -> dict[str, str]:
        return self._faults.get(StepNeeds.of(planned), {}) if self._faults else {}


def _nodes_to_come(up: Counter[str]) -> Iterator[Amounts]:
    """The resources of each node that Ray's autoscaler may yet start."""
    for group in ray_internals.autoscaler_groups():
        most = _MOST_NODES if group.max_count < 0 else min(group.max_count, _MOST_NODES)
        yield from [dict(group.resources)] * (most - up[group.name])
