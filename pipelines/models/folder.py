"""A model on disk. The folder stands alone: graph, weights, tokenizer and label names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from plait.errors import InputError
from plait.ops.lazy import Weight, Weights
from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.types import TOKENIZER_FILES
from plait.pipelines.files import files_among, link_or_copy
from plait.pipelines.models.model import Model
from plait.pipelines.models.own_ops import check_own_ops, own_ops
from plait.pipelines.models.weights import open_weights, write_weights
from plait.pipelines.store.formats import read_json, write_json
from plait.pipelines.store.run_model import BEST, WhichCheckpoint

MODEL_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
TRAINED_ON_FILE = "trained_on.safetensors"
INHERITED_FILES = (*TOKENIZER_FILES, TRAINED_ON_FILE)
"""What a model takes over from the one that it is made of."""


def write_model(
    folder: Path, model: Model, weights: Mapping[str, Weight], tokenizer: Path | None
) -> None:
    """`tokenizer` is a folder to take `INHERITED_FILES` from, if it has any."""
    write_weights(folder, weights)
    describe_model(folder, model, tokenizer)


def describe_model(folder: Path, model: Model, tokenizer: Path | None) -> None:
    """All of a model's folder but its weights."""
    for file in files_among(tokenizer, INHERITED_FILES) if tokenizer else ():
        link_or_copy(file, folder / file.name)
    write_json(folder / MODEL_FILE, {**model.model_dump(mode="json"), "own_ops": own_ops(model)})


def open_model(folder: Path) -> Artifact[Model]:
    if not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a Plait model: it has no {MODEL_FILE}")
    fields = read_json(folder / MODEL_FILE)
    saved_ops = fields.pop("own_ops", {})
    model = Model.model_validate(fields)
    if model.module:
        model.module.check_stored(folder)
    check_own_ops(model, saved_ops, folder)
    return Artifact(folder, model)


def at_checkpoint(model: Artifact[Model], checkpoint: WhichCheckpoint) -> Artifact[Model]:
    if checkpoint == "last":
        return model
    if not (model.path / BEST).is_dir():
        raise InputError("the model has no best checkpoint", hint="set train.eval_every")
    return open_model(model.path / BEST)


def weights_of(model: Artifact[Model]) -> Weights:
    """By name, in their stored types. `np.asarray` reads one, and slicing reads a part of one."""
    return open_weights(model.path, model.type.graph(training=True).variables, shared=True)
