"""The steps that export a checkpoint to a folder of the user's, and import one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from plait.errors import InputError
from plait.pipelines.artifacts import Artifact, ArtifactType, digest_file
from plait.pipelines.checkpoints.checkpoint import (
    MARKER,
    Checkpoint,
    checkpoint_files,
    find_checkpoint,
)
from plait.pipelines.checkpoints.resuming import check_same_model
from plait.pipelines.context import Context, Setting
from plait.pipelines.files import new_folder
from plait.pipelines.models.folder import describe_model, open_model
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import open_weights, write_weights
from plait.pipelines.step import Step, step
from plait.pipelines.store.checkpoint_names import name_for
from plait.pipelines.store.formats import Damaged, read_json
from plait.pipelines.store.run_checkpoints import split_reference
from plait.pipelines.store.run_index import is_run_id, model_folder, model_of_run, read_run
from plait.pipelines.store.run_model import BEST


@step("train.checkpoint.save")
class Save(Step):
    """Copy a trained model, with its optimizer state and position, to `dir`/update-N."""

    seeded = False
    destinations = ("dir",)

    dir: str

    def check(self, setting: Setting, model: Model) -> Model:
        if Path(self.dir).expanduser().is_file():
            raise InputError(f"{self.dir} is a file, not a folder")
        if not model.updates:
            raise InputError("the model has not been trained", hint="connect a train.fit step")
        return model

    def run(self, context: Context, model: Artifact[Model]) -> Model:
        checkpoint = Checkpoint.open(model.path)
        target = self._target(model.type)
        if (target / MARKER).exists() and read_json(target / MARKER)["files"] != checkpoint.digests:
            raise InputError(
                f"{target} already holds another checkpoint",
                hint="choose another dir, or remove it",
            )
        with new_folder(target) as folder:
            checkpoint.copy_to(folder, shared=False)
        checkpoint.copy_to(context.output)
        context.note(f"saved {target}")
        return model.type

    def still_holds(self, artifact: Artifact[Any]) -> bool:
        try:
            saved = Checkpoint.open(self._target(artifact.type))
        except Damaged:
            return False
        return saved.digests == read_json(artifact.path / MARKER)["files"]

    def _target(self, model: Model) -> Path:
        return Path(self.dir).expanduser() / name_for(model.updates)


@step("train.checkpoint.load")
class Load(Step):
    """Read a checkpoint. A `train.fit` that follows goes on from it, up to its own `steps`."""

    seeded = False
    runs = ("path",)

    path: str
    """A checkpoint, a folder of them (meaning the latest), a run, or `RUN@400`."""
    optimizer: bool = True
    """If false, only the model is read, and training starts afresh from its weights."""
    strict: bool = True
    """Whether a connected `model` must be the very graph that was saved."""

    def check(self, setting: Setting, model: Model | None = None) -> Model:
        saved = open_model(self._model_in(self._find())).type
        if model and self.strict:
            check_same_model(model, saved)
        elif model:
            saved = saved.model_copy(update={"spec": model.spec})
        return saved.model_copy(update={"continues": self.optimizer})

    def reads(self) -> list[Path]:
        return checkpoint_files(self.path)

    def identity(self, inputs: Mapping[str, ArtifactType]) -> dict[str, Any]:
        checkpoint = self._find()
        best = {} if self._model_in(checkpoint) == checkpoint.path else {"checkpoint": BEST}
        return {**super().identity(inputs), "path": digest_file(checkpoint.path / MARKER), **best}

    def run(self, context: Context, model: Artifact[Model] | None = None) -> Model:
        loaded = self.check(context, model.type if model else None)
        checkpoint = self._find(context.note)
        if self.optimizer:
            checkpoint.copy_to(context.output, shared=False)
        else:
            write_weights(context.output, open_weights(self._model_in(checkpoint)))
            describe_model(context.output, loaded, checkpoint.path)
        return loaded

    def _find(self, note: Callable[[str], None] = lambda text: None) -> Checkpoint:
        """The best weights alone are inside the last checkpoint."""
        run_id, _ = split_reference(self.path)
        return find_checkpoint(run_id if self._names_best_weights() else self.path, note)

    def _names_best_weights(self) -> bool:
        run_id, which = split_reference(self.path)
        return not self.optimizer and is_run_id(run_id) and which == BEST

    def _model_in(self, checkpoint: Checkpoint) -> Path:
        """A run id's weights alone are those that it scored. Only the last have optimizer state."""
        if self._names_best_weights():
            return Path(model_folder(self.path))
        if self.optimizer or not is_run_id(self.path) or not (checkpoint.path / BEST).is_dir():
            return checkpoint.path
        best = model_of_run(read_run(self.path)).checkpoint == "best"
        return checkpoint.path / BEST if best else checkpoint.path
