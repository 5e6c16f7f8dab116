"""Costs a plan, with those sizes that only a run can tell and that take a moment to find."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.errors import located
from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context
from plait.pipelines.data.load import LoadData
from plait.pipelines.data.mixture import Mix
from plait.pipelines.data.packed import open_training
from plait.pipelines.data.readers.text import COMPRESSED
from plait.pipelines.data.types import TRAIN, Dataset
from plait.pipelines.models.model import Model
from plait.pipelines.planning.costing.memory_check import (
    TrainingStep,
    local_capacity,
    training_steps,
)
from plait.pipelines.planning.costing.report import Report, cost_model
from plait.pipelines.planning.plan import Plan
from plait.pipelines.tokenization.encode import Encode
from plait.pipelines.tokenization.train import TrainTokenizer
from plait.pipelines.training.budget import UNKNOWN
from plait.pipelines.training.length import Length

MAX_BYTES = 4 << 20
_QUICK = (LoadData, TrainTokenizer, Encode, Mix)


def cost_plan(plan: Plan, done: Mapping[str, Artifact[Any]], *, local: bool) -> Report | None:
    """The last training if there is one, and otherwise the last model's forward pass."""
    with TemporaryDirectory(prefix="plait-plan-") as scratch:
        made = dry_run(plan, done, Path(scratch))
        types = plan.retyped({name: each.type for name, each in made.items()})
        if trainings := list(training_steps(plan, types)):
            last, backend = trainings[-1], trainings[-1].planned.setting.backend
            # Asking a GPU for its size would import the framework.
            capacity = (
                local_capacity(backend, last.settings.workers, probe=False) if local else UNKNOWN
            )
            report = cost_model(last.model, last.settings, backend, last.data, capacity)
            return replace(report, length=_length(last, made.get(last.planned.inputs["data"])))
    models = [type for name in plan.steps if isinstance(type := types[name], Model)]
    return cost_model(models[-1], backend=plan.manifest.backend) if models else None


def dry_run(
    plan: Plan, done: Mapping[str, Artifact[Any]], scratch: Path
) -> dict[str, Artifact[Any]]:
    """What is `done`, and small local data sets, read and tokenized in the folder `scratch`."""
    made = dict(done)
    for name, planned in plan.steps.items():
        step, sources = planned.step, planned.inputs.values()
        # A store at a URL may hold an input without a copy on this machine.
        at_hand = all(source in made and made[source].path.exists() for source in sources)
        reads = (plan.steps[earlier].step for earlier in (name, *plan.ancestors(name)))
        small = [_is_small(each) for each in reads if isinstance(each, LoadData)]
        if name not in made and isinstance(step, _QUICK) and at_hand and small and all(small):
            (folder := scratch / name).mkdir()
            with located(planned.place):
                type = step.run(
                    Context(output=folder), **{key: made[s] for key, s in planned.inputs.items()}
                )
            made[name] = Artifact(folder, type or planned.check({n: made[n].type for n in sources}))
    return made


def _length(training: TrainingStep, data: Artifact[Dataset] | None) -> Length | None:
    """Without the data, it is known for windows of a stream, unless it is given in epochs."""
    settings, type = training.settings, training.data
    window = settings.context or training.model.context
    if data and data.path.exists():
        return Length.of(settings, open_training(data, window, isolated=settings.isolated))
    if settings.epochs or not (type.document and window):
        return None
    sources = [name for name, each in type.sources.items() if TRAIN in each.splits] or [""]
    return Length.by_means(settings, "tokens", dict.fromkeys(sources, Fraction(window)), {})


def _is_small(step: LoadData) -> bool:
    named = (path for path in (step.path, step.validation) if path)
    files = [Path(path).expanduser() for path in named if not path.startswith("builtin:")]
    plain = all(file.is_file() and file.suffix not in COMPRESSED for file in files)
    return plain and sum(file.stat().st_size for file in files) <= MAX_BYTES
