"""Works out a training's `Course`, on the driver and without a tensor framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from plait.backends.selection import traits_of
from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.checkpoint import find_checkpoint
from plait.pipelines.course import Course
from plait.pipelines.data.types import TRAIN, Dataset
from plait.pipelines.models.model import Model
from plait.pipelines.training.budget import Budget
from plait.pipelines.training.compiling import is_ragged, reason_on_any_machine
from plait.pipelines.training.length import Length
from plait.pipelines.training.settings import Training

_BY_UPDATE = ("steps", "epochs", "tokens", "schedule", "mix")


def describe_course(
    budget: Budget,
    identity: Mapping[str, Any],
    model: Model,
    data: Dataset,
    fetch: Callable[[], Artifact[Dataset] | None],
) -> Course | None:
    """None if only the data can tell the length, and `fetch` does not give it."""
    settings, length = budget.settings, budget.settings.steps
    if not length:
        if not (known := Length.expected(settings, model.context, data, fetch)):
            return None
        budget = budget.lasting(length := known.updates)
    constant = {key: value for key, value in identity.items() if key not in _BY_UPDATE}
    constant["warmup"] = settings.schedule.warmup_in(length)
    constant["compile"] = _compile_choice(budget, data)
    source, wanted = settings.checkpoint.source, settings.checkpoint
    done = find_checkpoint(source).position.update if source else model.updates * model.continues
    return Course(
        constant,
        _changes(settings, length, data),
        done,
        length,
        frozenset(update for update in wanted.milestones if done < update < length),
        wanted.every,
        settings.schedule.hold_end(length),
    ).until(length)


def _changes(settings: Training, length: int, data: Dataset) -> dict[int, dict[str, Any]]:
    sources = [name for name, source in data.sources.items() if TRAIN in source.splits]
    # Each phase counts, even one with the weights of the last: the sources' turns start afresh.
    changes: dict[int, dict[str, Any]]
    changes = {update: {"mix": weights} for update, weights in settings.weights(sources).items()}
    if decay := settings.schedule.decay(length):
        changes.setdefault(decay.start + 1, {})["decay"] = decay._asdict()
    return changes


def _compile_choice(budget: Budget, data: Dataset) -> bool | str:
    """Compiled code rounds differently. Trainings with equal answers here choose alike."""
    settings = budget.settings
    if traits_of(budget.backend).always_compiled:
        return True
    if settings.compile != "auto":
        return settings.compile
    # Where it would pay, it still depends on the worker having a compiler.
    return False if reason_on_any_machine(budget, ragged=is_ragged(settings, data)) else "auto"
