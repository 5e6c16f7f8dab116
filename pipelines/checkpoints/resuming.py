"""Where a training run starts from, and whether it can go on from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from plait.errors import InputError
from plait.ops.catalogue.optimizers import muon
from plait.ops.fingerprint import fingerprint
from plait.ops.lazy import Weights
from plait.ops.passes import select
from plait.ops.update import Update
from plait.pipelines.checkpoints.checkpoint import Checkpoint, Position
from plait.pipelines.models.folder import open_model
from plait.pipelines.models.media import check_rate
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import open_weights
from plait.pipelines.store.formats import Damaged


def check_same_model(model: Model, saved: Model) -> None:
    """Sizes that only a run can tell are taken from the checkpoint, and checked when they bind."""
    ours, theirs = (m.tokenizer and m.tokenizer.digest for m in (model, saved))
    if ours and theirs and ours != theirs:
        raise InputError(
            "the checkpoint was trained with another tokenizer",
            hint="to encode with its own, give its folder as model.source too",
        )
    if model.labels and saved.labels and model.labels != saved.labels:
        raise InputError(f"the checkpoint has other labels: {list(saved.labels)}")
    if model.media and saved.media:
        check_rate(saved.media, model.media.sample_rate, "data.sample_rate")
    if model.module and None in model.sizes.values():  # It has been built with stand-ins.
        return
    sizes = {name: size or saved.sizes.get(name) for name, size in model.sizes.items()}
    if _computation(model.model_copy(update={"sizes": sizes})) != _computation(saved):
        before = saved.spec.settings
        changes = [
            f"model.{key} was {before.get(key)!r}"
            for key, value in model.spec.settings.items()
            if before.get(key) != value
        ]
        raise InputError("the checkpoint is of another model", hint="; ".join(changes))


def _computation(model: Model) -> str:
    """A digest of the model in evaluation, without the inputs that only training reads."""
    graph = model.graph()
    return fingerprint(select(graph, graph.outputs))


def optimizer_state(checkpoint: Checkpoint, update: Update) -> Weights:
    try:
        return open_weights(checkpoint.path, update.graph.variables, "optimizer")
    except InputError as error:
        uses_muon = any(rule.op is muon for rule in update.rules.values())
        if uses_muon and not isinstance(error, Damaged):
            error.hint = (
                "if Muon moved its embeddings and head too, set optimizer.hidden_only=false; "
                "optimizer.exclude must also be as it was"
            )
        raise


def check_resumable(checkpoint: Checkpoint, model: Model, end: Position) -> None:
    check_same_model(model, open_model(checkpoint.path).type)
    start = checkpoint.position
    if start.optimizer != end.optimizer:
        raise InputError(
            f"the checkpoint holds the state of {start.optimizer}, not {end.optimizer}",
            hint="to start afresh from its weights, use train.checkpoint.load with optimizer=false",
        )
    if start.update > end.update:
        raise InputError(
            f"the checkpoint is at update {start.update}, past train.steps={end.update}",
            hint="train.steps, epochs and tokens count from the start of the first run",
        )


def announce(checkpoint: Checkpoint, end: Position, note: Callable[[str], None]) -> None:
    start = checkpoint.position
    note(f"going on from update {start.update}")
    if (start.seed, start.batch_size) != (end.seed, end.batch_size):
        note(
            f"the checkpoint had seed={start.seed} and train.batch_size={start.batch_size}, "
            "so the order of the data does not continue from it"
        )
