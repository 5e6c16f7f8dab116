"""What a step asks Ray for, and whether the cluster can ever give it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from plait.errors import InputError
from plait.pipelines.planning.plan import PlannedStep

Amounts = Mapping[str, float]

# Small models gain nothing from more threads; `resources.cpus` asks for more.
_MOST_CPUS = 8


def request_for(
    planned: PlannedStep, nodes: Sequence[Amounts], concurrent_steps: int
) -> dict[str, float]:
    """For each worker. A backend step's get an even share of the CPUs, and any other's get one."""
    asked, backend, workers = planned.resources, planned.setting.backend, planned.step.team_size()
    request = {"CPU": 1.0}
    if planned.step.uses_backend:
        cpus = sum(node.get("CPU", 0) for node in nodes)
        share = min(int(cpus // (max(concurrent_steps, 1) * workers)), _MOST_CPUS)
        fitting = (n for n in range(share, 1, -1) if room_for({"CPU": n}, nodes) >= workers)
        request["CPU"] = next(fitting, 1)
        if backend.device_kind == "gpu":
            request["GPU"] = 1
        elif backend.device_kind == "tpu":  # One process uses all the chips of its host.
            request["TPU"] = max([1, *(node.get("TPU", 0) for node in nodes)])
    given = {"CPU": asked.cpus, "GPU": asked.gpus, "memory": asked.memory_gb, **asked.custom}
    request |= {name: amount for name, amount in given.items() if amount is not None}
    if "memory" in request:
        request["memory"] = int(request["memory"] * 2**30)
    return request


def room_for(request: Amounts, nodes: Sequence[Amounts]) -> float:
    """How many workers that each have `request` the nodes hold when they are idle."""
    # Ray counts resources in ten-thousandths, so ten workers of 0.1 fit in 1.
    return sum(
        min(((node.get(name, 0) + 1e-6) // n for name, n in request.items() if n), default=math.inf)
        for node in nodes
    )


def refuse_impossible(planned: PlannedStep, nodes: Sequence[Amounts]) -> None:
    request = request_for(planned, nodes, concurrent_steps=1)
    workers, room = planned.step.team_size(), room_for(request, nodes)
    if room >= workers:
        return
    if room:
        whole = {name: sum(node.get(name, 0) for node in nodes) for name in request}
        raise InputError(
            f"needs {workers} workers with {in_words(request)} each, but the cluster has "
            f"{in_words(whole)}, which is room for {room:g}",
            place=planned.place,
            hint=f"use fewer workers, lower steps.{planned.name}.resources, or use another cluster",
        )
    most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in request}
    raise InputError(
        f"needs {in_words(request)} on one node, but the most that any has is {in_words(most)}",
        place=planned.place,
        hint=f"change steps.{planned.name}.resources or the backend, or use another cluster",
    )


def shortfall(planned: PlannedStep, request: Amounts, nodes: Sequence[Amounts]) -> str | None:
    """What to tell the user if the step must wait for nodes to come."""
    workers = planned.step.team_size()
    if room_for(request, nodes) >= workers:
        return None
    return f"waiting for the cluster to grow: needs {workers} x {in_words(request)}"


def in_words(amounts: Amounts) -> str:
    return ", ".join(
        f"{n / 2**30:.1f} GiB of memory" if name == "memory" else f"{n:g} {name}"
        for name, n in amounts.items()
    )
