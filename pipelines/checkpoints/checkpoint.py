"""Checkpoints: a model's folder, with the optimizer's state and the position in training.

Nothing in one depends on the backend. Random numbers and batches are functions of the seed and the
update, so the position is those two integers.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plait.backends.process_group import ALONE, ProcessGroup
from plait.errors import InputError
from plait.ops.schema import Config
from plait.pipelines.artifacts import ATTACHMENTS, RECORD_FILE
from plait.pipelines.files import link_or_copy
from plait.pipelines.models.folder import open_model
from plait.pipelines.store.checkpoint_names import checkpoints_in, name_for
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.formats import Damaged, read_json, write_json
from plait.pipelines.store.run_checkpoints import split_reference
from plait.pipelines.store.run_index import checkpoint_folder, is_run_id
from plait.pipelines.store.run_model import BEST
from plait.pipelines.store.weight_names import base_digest

MARKER = "checkpoint.json"


class Position(Config):
    """How far a training has come, and what it must keep to go on alike."""

    update: int
    seed: int
    batch_size: int
    optimizer: str
    best_score: float | None = None
    """The `checkpoint.metric` of the model in the `best` folder."""
    stale: int = 0
    """Evaluations since that one."""
    validation_due: bool = False
    """Whether training was stopped while it validated this update."""
    threads: int | None = None
    """Of a run that is not finished, if their number decides how its sums are rounded."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, with the digest of each file in it."""

    path: Path
    position: Position
    digests: dict[str, str]

    @staticmethod
    def open(path: Path) -> Checkpoint:
        """Raises `Damaged` unless every file is as it was written."""
        fields = read_json(path / MARKER)
        for name, digest in fields["files"].items():
            inside = (path / name).resolve().is_relative_to(path.resolve())
            if not (inside and (path / name).is_file() and known_digest(path / name) == digest):
                raise Damaged(f"{path / name} is missing or damaged")
        return Checkpoint(path, Position.model_validate(fields["position"]), fields["files"])

    @staticmethod
    def lacks_files(path: Path) -> bool:
        """Whether its marker names files that are not here, as when other nodes wrote them."""
        with suppress(Damaged):
            return not all((path / name).exists() for name in read_json(path / MARKER)["files"])
        return False

    def copy_to(self, folder: Path, *, shared: bool = True) -> None:
        """A base's file is linked to even from a user's folder, being large and named by digest."""
        for name in (*self.digests, MARKER):
            link_or_copy(self.path / name, folder / name, shared=shared or bool(base_digest(name)))


def write_marker(folder: Path, position: Position, known: Mapping[str, str]) -> None:
    """A checkpoint's last file. `known` has the digests of some, which may be on other nodes."""
    files = dict(known)
    for path in filter(Path.is_file, folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name not in files and name.partition("/")[0] not in (ATTACHMENTS, RECORD_FILE):
            files[name] = base_digest(name) or known_digest(path)
    fields = {"position": position.model_dump(), "files": dict(sorted(files.items()))}
    write_json(folder / MARKER, fields)


def latest(
    folder: Path, note: Callable[[str], None], group: ProcessGroup = ALONE
) -> Checkpoint | None:
    """The newest checkpoint in a folder of them that is whole for every worker."""
    for update in json.loads(group.broadcast(json.dumps([*checkpoints_in(folder)]).encode())):
        try:
            found, fault = Checkpoint.open(folder / name_for(update)), ""
        except Damaged as error:
            found, fault = None, str(error)
        if not (faults := list(filter(None, group.gather(fault.encode())))):
            return found
        note(f"passing over a checkpoint: {faults[0].decode()}")
    return None


def staying(updates: Collection[int], keep: int, milestones: Collection[int]) -> set[int]:
    """The newest `keep` of these, and the milestones among them."""
    return {*sorted(updates, reverse=True)[:keep], *(n for n in milestones if n in updates)}


def find_checkpoint(reference: str, note: Callable[[str], None] = lambda text: None) -> Checkpoint:
    """From a checkpoint's folder, a folder of them (meaning the latest), a run id or `ID@400`."""
    path = checkpoint_folder(reference)
    run_id, which = split_reference(reference)
    if which == BEST and is_run_id(run_id):
        return _at_best(run_id, open_model(path).type.updates)
    if (path / MARKER).exists():
        return Checkpoint.open(path)
    if found := latest(path, note):
        return found
    raise InputError(
        f"there is no checkpoint at {reference}",
        hint="give a checkpoint's folder, a folder of them, or the id of a run that trained",
    )


def _at_best(run_id: str, update: int) -> Checkpoint:
    """The best model is weights alone, so going on from it takes the checkpoint of its update."""
    try:
        return find_checkpoint(f"{run_id}@{update}")
    except Damaged:
        raise
    except InputError:
        raise InputError(
            f"the best model of run {run_id} is of update {update}, whose optimizer state is gone",
            hint=f"to train afresh from its weights, use model.source={run_id}@best",
        ) from None


def checkpoint_files(reference: str) -> list[Path]:
    """Those of the checkpoint that a path names. A run id's are in the store."""
    if not Path(reference).expanduser().exists():
        return []
    checkpoint = find_checkpoint(reference)
    return [checkpoint.path / name for name in (*checkpoint.digests, MARKER)]
