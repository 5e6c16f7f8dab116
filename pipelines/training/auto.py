"""Puts a choice in place of each `auto`, in the process that trains."""

from __future__ import annotations

from plait.backends.interface import Backend
from plait.pipelines.context import Context
from plait.pipelines.training.budget import Budget, Capacity
from plait.pipelines.training.compiling import reason_not_to_compile
from plait.pipelines.training.settings import Training


def agreed_rows(budget: Budget, capacity: Capacity, context: Context) -> int:
    """The micro-batch size: the least that any worker finds room for."""
    return min(map(int, context.team.gather(b"%d" % budget.rows(capacity))))


def without_auto(
    budget: Budget, rows: int, backend: Backend, context: Context, *, ragged: bool
) -> Training:
    settings = budget.settings
    if settings.micro_batch_size == "auto":
        context.note(f"the micro-batch size is {rows}")
        settings = settings.model_copy(update={"micro_batch_size": rows})
    if settings.compile == "auto" and not backend.traits.always_compiled:
        reason = reason_not_to_compile(budget, ragged=ragged)
        context.note(f"not compiling: {reason}" if reason else "compiling: the run is long")
        settings = settings.model_copy(update={"compile": not reason})
    return settings
