"""Which checkpoint a training goes on from, and what it takes over besides the weights."""

from __future__ import annotations

from functools import partial

from plait.backends.background import patiently
from plait.backends.process_group import ProcessGroup
from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.checkpoint import Checkpoint, Position, find_checkpoint, latest
from plait.pipelines.checkpoints.resuming import announce, check_resumable
from plait.pipelines.checkpoints.saving import CheckpointWriter
from plait.pipelines.checkpoints.series import Series
from plait.pipelines.context import Context
from plait.pipelines.data.types import VALIDATION
from plait.pipelines.models.model import Model
from plait.pipelines.models.trained_on import TRAINED_ON
from plait.pipelines.training.settings import Checkpointing
from plait.pipelines.training.validation import Validator


def find_start(
    settings: Checkpointing, context: Context, model: Artifact[Model], end: Position
) -> Checkpoint | None:
    start = patiently(context.team, partial(_furthest, settings, context, model))
    if start:
        check_resumable(start, model.type, end)
        announce(start, end, context.note)
    return start


def take_over(
    start: Checkpoint,
    validator: Validator | None,
    writer: CheckpointWriter,
    series: Series,
    *,
    resumed: bool,
) -> None:
    """Another run's validation curve is kept only if this run validates as that one did."""
    if validator and resumed:
        validator.restore_best(start, writer)
    validates_alike = resumed or (validator and validator.adopt_best(start, writer))
    series.replay(start, without=() if validates_alike else (VALIDATION, TRAINED_ON))


def _furthest(
    settings: Checkpointing, context: Context, model: Artifact[Model], group: ProcessGroup
) -> Checkpoint | None:
    """An earlier attempt's checkpoint comes first: it already descends from any other."""
    if context.checkpoints and settings.resume != "never":
        own = latest(context.checkpoints, context.note, group)
        if own:
            return own
    earlier = latest(context.inherited, context.note, group) if context.inherited else None
    if earlier:
        context.note("this training was begun under another version of Plait or a library")
        return earlier
    if settings.source:
        return find_checkpoint(settings.source, context.note)
    return Checkpoint.open(model.path) if model.type.continues else None
