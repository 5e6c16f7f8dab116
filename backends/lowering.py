"""Which composites a backend runs with a kernel and which as their expansion, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from plait.backends.traits import Traits
from plait.ops.graph import Call, Node
from plait.ops.update import Update

Runs: TypeAlias = Literal["kernel", "expansion"]


@dataclass(frozen=True)
class KernelChoice:
    """How some calls of one op run, and why."""

    op: str
    runs: Runs
    why: str
    count: int
    first: str
    """The path of the first node that it is true of."""


def explain(traits: Traits, body: Iterable[Node | Call]) -> list[KernelChoice]:
    """Calls that fare alike are one entry. Those inside an expansion are listed too."""
    paths: dict[tuple[str, Runs, str], list[str]] = {}
    for call, runs, why in _verdicts(traits, body):
        paths.setdefault((call.op, runs, why), []).append(call.origin.path)
    return [KernelChoice(*key, len(alike), alike[0]) for key, alike in paths.items()]


def explain_update(traits: Traits, update: Update) -> list[KernelChoice]:
    fused = not traits.always_compiled and traits.updates_in_place(update)
    why = "every weight follows a rule that it fuses" if fused else "not every rule is fused"
    runs: Runs = "kernel" if fused else "expansion"
    rules = Counter(rule.op.id for rule in update.rules.values())
    why = _no_kernel(traits) if traits.always_compiled else why
    return [KernelChoice(op, runs, why, count, "optimizer") for op, count in rules.items()]


def _verdicts(traits: Traits, body: Iterable[Node | Call]) -> Iterator[tuple[Call, Runs, str]]:
    for item in body:
        if isinstance(item, Node):
            for block in item.blocks.values():
                yield from _verdicts(traits, block.body)
        elif traits.kernel_for(item):
            yield item, "kernel", "its guard holds"
        else:
            objections = (k.objection(item) for k in traits.kernels if k.name == item.op)
            yield item, "expansion", "; ".join(filter(None, objections)) or _no_kernel(traits)
            yield from _verdicts(traits, item.body)


def _no_kernel(traits: Traits) -> str:
    if traits.always_compiled:
        return f"the {traits.name} backend leaves fusing to its compiler"
    return f"the {traits.name} backend has no kernel for it"
