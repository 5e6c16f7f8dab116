"""What `train.compile=auto` chooses.

Compiled code rounds differently, and a resumed run must reach the same bits. So the choice rests
on the manifest and on whether there is a compiler, never on a clock or on what is in a cache.
"""

from __future__ import annotations

import os
import shutil
from importlib.util import find_spec

from plait.backends.layers import hoisted_spans
from plait.backends.selection import traits_of
from plait.backends.traits import Kernel
from plait.errors import InputError
from plait.ops.costs.work import itemised_work
from plait.ops.graph import nodes
from plait.ops.module_call import module_in
from plait.ops.sizes import evaluate
from plait.pipelines.data.types import Dataset
from plait.pipelines.training.budget import Budget, sizes_for
from plait.pipelines.training.settings import Training


def as_compiled(budget: Budget) -> Budget:
    """With `train.compile` true, if `auto` may yet choose that."""
    settings = budget.settings
    if settings.compile != "auto" or (
        settings.steps and reason_not_to_compile(budget, ragged=False)
    ):
        return budget
    return budget.with_compile(True)


def is_ragged(settings: Training, data: Dataset) -> bool:
    """Whether its batches differ in length."""
    padded = any(column.ragged for column in data.columns.values())
    return padded and not (data.document or settings.pack)


def reason_not_to_compile(budget: Budget, *, ragged: bool) -> str | None:
    if reason := reason_on_any_machine(budget, ragged=ragged):
        return reason
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "there is no C++ compiler (g++, or CXX)"
    for module in traits_of(budget.backend).compiler_modules:
        if not find_spec(module):
            return f"{module} is not installed"
    return None


def reason_on_any_machine(budget: Budget, *, ragged: bool) -> str | None:
    traits, settings, update = traits_of(budget.backend), budget.settings, budget.update
    if module_in(update.measured):
        return "what a torch module would gain is not known; train.compile=true compiles it"
    if traits.compile_break_even is None:
        return f"it is not known to pay on {traits.name}"
    try:
        for graph in (update.measured, update.graph):
            traits.refuse_unsupported(graph, compiled=True)
    except InputError as refusal:
        return refusal.message
    if ragged:
        return "rows differ in length, and each length would be compiled anew"
    if _fusible_elements(budget) * settings.updates < traits.compile_break_even * _nodes(budget):
        return "the run is too short to repay it"
    return None


def _fusible_elements(budget: Budget) -> int:
    """Those that one update computes outside native kernels, on which a compiler cannot improve."""
    sizes = sizes_for(budget.update.measured, budget.share, budget.lengths)
    return sum(
        evaluate(work.elementwise, sizes)
        for entry, work in itemised_work(budget.worker.tape)
        if not isinstance(entry.node.operation, Kernel)
    )


def _nodes(budget: Budget) -> int:
    """Those to compile. Equal layers count once."""
    lowered = budget.worker.lowered
    spans = hoisted_spans(nodes(lowered.body), lowered.results, lowered.layers)
    return sum({span.structure: len(span.body) for span in spans}.values())
