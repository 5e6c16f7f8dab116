"""What a plan's trainings will come to, as far as that is known before they run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.checkpoint import staying
from plait.pipelines.course import Course
from plait.pipelines.planning.costing.memory_check import TrainingStep, training_steps
from plait.pipelines.planning.costing.report import assumed_sizes, cost_model
from plait.pipelines.planning.plan import Plan


@dataclass(frozen=True)
class ExpectedTraining:
    """A training, with likely values for the sizes that only a run can tell."""

    step: TrainingStep
    course: Course | None

    @property
    def length(self) -> int | None:
        return self.course.length if self.course else self.step.settings.steps

    def bytes_kept(self, start: int, beginning: Course) -> int:
        """Of the checkpoints that stay when it trains from `start` to the end of `beginning`."""
        wanted = self.step.settings.checkpoint
        regular = range(0, beginning.length, wanted.every or beginning.length)[-wanted.keep :]
        earlier = {n for n in (*regular, *beginning.milestones) if start < n < beginning.length}
        count = 1 + len(staying(earlier, wanted.keep - 1, beginning.milestones))
        return count * self._checkpoint_bytes

    @cached_property
    def _checkpoint_bytes(self) -> int:
        whole = self.step.settings.model_copy(update={"workers": 1})
        backend = self.step.planned.setting.backend
        return cost_model(self.step.model, whole, backend, self.step.data).memory.host


def expected_trainings(
    plan: Plan, made: Mapping[str, Artifact[Any]]
) -> dict[str, ExpectedTraining]:
    """`made` is what the store or a dry run has of its steps."""
    found = {}
    for step in training_steps(plan, plan.retyped({name: a.type for name, a in made.items()})):
        planned, sizes = step.planned, step.model.sizes | assumed_sizes(step.model)
        types = {"model": step.model.model_copy(update={"sizes": sizes}), "data": step.data}
        files = {name: made.get(source) for name, source in planned.inputs.items()}
        course = planned.step.course(planned.setting, types, partial(_if_here, files))
        found[planned.name] = ExpectedTraining(step, course)
    return found


def _if_here(files: Mapping[str, Artifact[Any] | None], name: str) -> Artifact[Any] | None:
    return artifact if (artifact := files[name]) and artifact.path.exists() else None
