"""What all benchmarks share: which of a training's checkpoints they score."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import PositiveInt

from plait.errors import InputError, located
from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context, Event, Metrics, Progress
from plait.pipelines.data.types import VALIDATION
from plait.pipelines.metrics.evidence import is_bound
from plait.pipelines.models.folder import at_checkpoint, open_model
from plait.pipelines.models.model import Model
from plait.pipelines.step import Step, WhichCheckpoint
from plait.pipelines.store.checkpoint_names import KEPT, checkpoints_in
from plait.pipelines.store.run_checkpoints import split_reference
from plait.pipelines.store.run_index import is_run_id, model_folder

MILESTONES = "milestones"
"""Takes the place of `validation` in the names of the curves, which training's own series has."""


class BenchmarkStep(Step):
    """A step that scores its input `model`, and perhaps that model's earlier checkpoints."""

    uses_backend = True
    runs = ("milestones_of",)

    checkpoint: WhichCheckpoint = "last"
    milestones: tuple[PositiveInt, ...] = ()
    """Updates whose checkpoints are scored too, as a curve."""
    milestones_of: str | None = None
    """The run that has those checkpoints, if this manifest does not train the model."""

    def score(self, context: Context, model: Artifact[Model], **inputs: Any) -> None:
        """Report one model's results, and attach its files."""
        raise NotImplementedError

    def scored_checkpoint(self) -> WhichCheckpoint:
        return self.checkpoint

    def scored_milestones(self) -> tuple[int, ...]:
        return self.milestones

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        config = self.model_dump(mode="json", exclude={"milestones", "milestones_of"})
        if self.milestones:
            config["milestones"] = sorted(set(self.milestones))
        if self.milestones and not inputs["model"].updates:
            config["milestones_of"] = self._run()
        return config

    def check_milestones(self, model: Model) -> None:
        if not model.updates:
            self._of_the_run()

    def score_each(self, context: Context, model: Artifact[Model], **inputs: Any) -> None:
        """`score` the milestones, whose results become points of curves, and then the model."""
        final = at_checkpoint(model, self.checkpoint)
        earlier = self._of_training(context, model) if model.type.updates else self._of_the_run()
        for update, folder in sorted(earlier.items()):
            if update != final.type.updates:
                with TemporaryDirectory(prefix="plait-") as scratch:
                    emit = partial(_as_point, context, update, keep=False)
                    aside = replace(context, emit=emit, output=Path(scratch))
                    self.score(aside, open_model(folder), **inputs)
        if self.milestones and final.type.updates:
            context = replace(context, emit=partial(_as_point, context, final.type.updates))
        self.score(context, final, **inputs)

    def _of_training(self, context: Context, model: Artifact[Model]) -> dict[int, Path]:
        held = checkpoints_in(model.path / KEPT) | {model.type.updates: model.path}
        if missing := sorted(set(self.milestones) - held.keys()):
            context.note(f"not scored, as training kept no checkpoint there: updates {missing}")
        return {update: held[update] for update in self.milestones if update in held}

    def _of_the_run(self) -> dict[int, Path]:
        with located("milestones"):
            return {n: Path(model_folder(f"{self._run()}@{n}")) for n in self.milestones}

    def _run(self) -> str:
        run_id, _ = split_reference(self.milestones_of or "")
        if not is_run_id(run_id):
            raise InputError(
                "the model is not trained here, and does not come from a run",
                hint="give a run as model.source, or set this step's milestones to []",
            )
        return run_id


def _as_point(context: Context, update: int, event: Event, *, keep: bool = True) -> None:
    """With `keep`, the event is also passed on as it is."""
    if isinstance(event, Metrics):
        values = {
            f"{MILESTONES}/{name.removeprefix(f'{VALIDATION}/')}": value
            for name, value in event.values.items()
            if not (is_bound(name) or name.endswith("/count"))
        }
        context.report(values, update)
    if keep or isinstance(event, Progress):
        context.emit(event)
