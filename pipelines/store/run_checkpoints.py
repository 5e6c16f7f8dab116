"""The checkpoints of a run's training, which `RUN@400`, `RUN@best` and `RUN@last` name."""

from __future__ import annotations

import re
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.store.checkpoint_names import KEPT, checkpoints_in, name_for, updates_among
from plait.pipelines.store.remote import fetch
from plait.pipelines.store.run_model import BEST
from plait.pipelines.store.runs import StepResult
from plait.pipelines.store.stored_wiring import stored_record
from plait.pipelines.store.volume import Volume


def split_reference(reference: str) -> tuple[str, str]:
    """The run, and which of its checkpoints, or "" if it names none."""
    found = re.fullmatch(r"(.+)@(best|last|[0-9]{1,9})", reference)
    return (found[1], found[2]) if found else (reference, "")


def checkpoint_of(run_id: str, training: StepResult, which: str) -> Path:
    """A local folder. That of the best has no optimizer state."""
    if not (held := _addresses(training)):
        where = training.checkpoints or training.path
        hint = f"they were in {where}; a finished training's belong to the run that finished it"
        raise InputError(f"run {run_id} has no checkpoints in the store", hint=hint)
    if which == BEST:
        if not (folder := fetch(f"{held[max(held)]}/{BEST}")).is_dir():
            raise InputError(
                f"run {run_id} has no best checkpoint, since it never validated",
                hint="leave out @best for its final model, or train with train.eval_every set",
            )
        return folder
    if (update := max(held) if which == "last" else int(which)) not in held:
        raise InputError(
            f"run {run_id} has no checkpoint of update {update}",
            hint=f"it has {', '.join(map(str, sorted(held)))}; "
            "checkpoint.keep and checkpoint.milestones say which stay",
        )
    return fetch(held[update])


def _addresses(training: StepResult) -> dict[int, str]:
    if training.checkpoints:
        return {n: str(path) for n, path in checkpoints_in(fetch(training.checkpoints)).items()}
    if not (training.path and (record := stored_record(training))):
        return {}
    earlier = updates_among(Volume(training.path).names(KEPT))
    addresses = {update: f"{training.path}/{KEPT}/{name_for(update)}" for update in earlier}
    return addresses | {record["type"]["updates"]: training.path}
