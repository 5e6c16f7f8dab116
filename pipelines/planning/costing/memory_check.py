"""Refuses, before any step runs, a plan whose training cannot fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from plait.backends.choice import BackendChoice
from plait.backends.memory import host_capacity
from plait.backends.selection import traits_of
from plait.errors import InputError, located
from plait.ops.narrowing import held_as
from plait.ops.types import itemsize
from plait.ops.update import build_update
from plait.pipelines.artifacts import ArtifactType
from plait.pipelines.data.types import Dataset
from plait.pipelines.evaluation.bench import Evaluate
from plait.pipelines.models.model import Model
from plait.pipelines.planning.costing.report import assumed_sizes
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.training.budget import UNKNOWN, Budget, Capacity, in_words, row_lengths
from plait.pipelines.training.compiling import as_compiled
from plait.pipelines.training.settings import Training


@dataclass(frozen=True)
class TrainingStep:
    """A step that trains, with the types of its inputs."""

    planned: PlannedStep
    settings: Training
    model: Model
    data: Dataset


def training_steps(plan: Plan, types: Mapping[str, ArtifactType]) -> Iterator[TrainingStep]:
    for planned in plan.steps.values():
        if isinstance(planned.step, Training):
            model, data = (types.get(planned.inputs.get(name, "")) for name in ("model", "data"))
            if isinstance(model, Model) and isinstance(data, Dataset):
                yield TrainingStep(planned, planned.step, model, data)


def local_capacity(backend: BackendChoice, workers: int, *, probe: bool = True) -> Capacity:
    """What each worker can have of this machine."""
    traits = traits_of(backend)
    return Capacity.of(
        traits, host_capacity() // workers, traits.probe_capacity() if probe else None
    )


def check_memory(plan: Plan, *, local: bool) -> None:
    """Unless the plan runs on this machine, only a stated `train.memory_gb` is held against it.

    What is not known yet is taken at its smallest. The step checks again when it knows everything.
    """
    for step in training_steps(plan, plan.types):
        settings, backend = step.settings, step.planned.setting.backend
        capacity = local_capacity(backend, settings.workers) if local else UNKNOWN
        if not (settings.check_memory and (local or settings.memory_gb)):
            continue
        smallest = dict.fromkeys(assumed_sizes(step.model), 1)
        graph = step.model.graph(training=True, precision=settings.precision, sizes=smallest)
        lengths, guessed = row_lengths(step.model, graph, step.data, settings.context)
        if guessed and "tokens" not in graph.inputs:
            continue  # A sound, say, may have a least length that only its ops know.
        update = build_update(graph, settings.optimizer, settings.clip, settings.precision)
        budget = Budget(settings, update, backend, lengths | dict.fromkeys(guessed, 1))
        rows = budget.rows(capacity)
        if budget.refusal(rows, capacity) and (
            refusal := as_compiled(budget).refusal(rows, capacity)
        ):
            with located(step.planned.place):
                raise refusal
    if local and all(step.settings.check_memory for step in training_steps(plan, plan.types)):
        _check_evaluations(plan)


def _check_evaluations(plan: Plan) -> None:
    """A model that is sharded for training may not fit the one device that then scores it."""
    for planned in plan.steps.values():
        step, model = planned.step, plan.types.get(planned.inputs.get("model", ""))
        if not (isinstance(step, Evaluate) and isinstance(model, Model)):
            continue
        room = local_capacity(planned.setting.backend, step.workers).device
        graph = model.graph(sizes=dict.fromkeys(assumed_sizes(model), 1))
        narrow = graph.parameters.keys() if not model.updates else model.frozen
        held = held_as(graph, dict.fromkeys(narrow, model.stored_as or "float32")).variables
        needed = sum(int(v.value.type.size) * itemsize(v.dtype) for v in held.values())
        needed //= step.workers if step.strategy == "fsdp" else 1
        if room and needed > room:
            raise InputError(
                f"a worker needs {in_words(needed)} for the weights alone, "
                f"but its device has {in_words(room)}",
                place=planned.place,
                hint="divide them among devices, with bench.workers and bench.strategy=fsdp",
            )
