"""Costs a plan, with those sizes that only a run can tell and that take a moment to find."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.errors import located
from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context
from plait.pipelines.data.load import LoadData
from plait.pipelines.data.mixture import Mix
from plait.pipelines.data.readers.text import COMPRESSED
from plait.pipelines.data.types import Dataset
from plait.pipelines.models.model import Model
from plait.pipelines.planning.costing.memory_check import (
    TrainingStep,
    local_capacity,
    training_steps,
)
from plait.pipelines.planning.costing.report import Report, cost_model
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.tokenization.encode import Encode
from plait.pipelines.tokenization.train import TrainTokenizer
from plait.pipelines.training.budget import UNKNOWN
from plait.pipelines.training.length import Length

MAX_BYTES = 4 << 20
_QUICK = (LoadData, TrainTokenizer, Encode, Mix)


def cost_plan(plan: Plan, done: Mapping[str, Artifact[Any]], *, local: bool) -> Report | None:
    """The last training if there is one, and otherwise the last model's forward pass."""
    with DryRun() as dry_run:
        made = dry_run(plan, done)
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


class DryRun(ExitStack):
    """Reads and tokenizes small local data sets, in folders that last as long as its block."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[str, Artifact[Any]] = {}

    def __call__(self, plan: Plan, done: Mapping[str, Artifact[Any]]) -> dict[str, Artifact[Any]]:
        """What is `done`, and what it can make of that."""
        made = dict(done)
        for name, planned in plan.steps.items():
            step, sources = planned.step, planned.inputs.values()
            # A store at a URL may hold an input without a copy on this machine.
            at_hand = all(source in made and made[source].path.exists() for source in sources)
            reads = (plan.steps[earlier].step for earlier in (name, *plan.ancestors(name)))
            small = [_is_small(each) for each in reads if isinstance(each, LoadData)]
            if name not in made and isinstance(step, _QUICK) and at_hand and small and all(small):
                made[name] = self._run(planned, made)
        return made

    def _run(self, planned: PlannedStep, made: Mapping[str, Artifact[Any]]) -> Artifact[Any]:
        """Once for all the plans that have the step."""
        inputs = {key: made[source] for key, source in planned.inputs.items()}
        if (work := repr((planned.step, inputs))) not in self._made:
            folder = Path(self.enter_context(TemporaryDirectory(prefix="plait-plan-")))
            with located(planned.place):
                type = planned.step.run(Context(output=folder), **inputs)
            type = type or planned.check({name: each.type for name, each in made.items()})
            self._made[work] = Artifact(folder, type)
        return self._made[work]


def _length(training: TrainingStep, data: Artifact[Dataset] | None) -> Length | None:
    files = data if data and data.path.exists() else None
    return Length.expected(training.settings, training.model.context, training.data, lambda: files)


def _is_small(step: LoadData) -> bool:
    named = (path for path in (step.path, step.validation) if path)
    files = [Path(path).expanduser() for path in named if not path.startswith("builtin:")]
    plain = all(file.is_file() and file.suffix not in COMPRESSED for file in files)
    return plain and sum(file.stat().st_size for file in files) <= MAX_BYTES
