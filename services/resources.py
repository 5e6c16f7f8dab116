"""What a step asks Ray for, and whether the cluster can ever give it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from plait.errors import InputError
from plait.pipelines.plan import PlannedStep

Amounts = Mapping[str, float]

# Small models gain nothing from more threads; `resources.cpus` asks for more.
_MOST_CPUS = 8


def request_for(planned: PlannedStep, nodes: Sequence[Amounts], rivals: int) -> dict[str, float]:
    """By default a backend step gets an even share of the CPUs, and any other step gets one."""
    asked, backend = planned.resources, planned.setting.backend
    request = {"CPU": 1.0}
    if planned.step.uses_backend:
        cpus = [node.get("CPU", 0) for node in nodes]
        request["CPU"] = max(1, min(sum(cpus) // max(rivals, 1), max(cpus), _MOST_CPUS))
        if backend.device_kind != "cpu":
            request[backend.device_kind.upper()] = 1
    given = {"CPU": asked.cpus, "GPU": asked.gpus, "memory": asked.memory_gb, **asked.custom}
    request |= {name: amount for name, amount in given.items() if amount is not None}
    if "memory" in request:
        request["memory"] = int(request["memory"] * 2**30)
    return request


def refuse_impossible(planned: PlannedStep, request: Amounts, nodes: Sequence[Amounts]) -> None:
    if any(all(node.get(name, 0) >= n for name, n in request.items()) for node in nodes):
        return
    most = {name: max(node.get(name, 0) for node in nodes) for name in request}
    raise InputError(
        f"needs {_in_words(request)} on one node, but the most that any has is {_in_words(most)}",
        place=planned.place,
        hint=f"change steps.{planned.name}.resources or the backend, or use another cluster",
    )


def _in_words(amounts: Amounts) -> str:
    return ", ".join(
        f"{n / 2**30:.1f} GiB of memory" if name == "memory" else f"{n:g} {name}"
        for name, n in amounts.items()
    )
