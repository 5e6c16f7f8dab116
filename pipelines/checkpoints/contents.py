"""What a checkpoint holds, and how the workers fill one folder with it together."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from plait.backends.process_group import ProcessGroup
from plait.ops.lazy import Weights
from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.checkpoint import Position
from plait.pipelines.checkpoints.parts import Part
from plait.pipelines.models.folder import describe_model
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import Places, link_bases, write_index
from plait.pipelines.store.run_model import BEST


class Snapshot(NamedTuple):
    """The weights that training moves, as they were after an update."""

    update: int
    part: Part


@dataclass(frozen=True)
class Contents:
    """One worker's view of a checkpoint that is yet to be written."""

    described: Artifact[Model]
    """A folder with all of the model but its weights."""
    frozen: Weights
    position: Position
    latest: Snapshot
    optimizer: Part
    best: Snapshot | None

    def write(self, folder: Path, group: ProcessGroup, *, hashed: bool) -> dict[str, str]:
        """Collective. All but the marker. Gives every worker's files, with digests if `hashed`."""
        models = {BEST: self.best, "": self.latest} if self.best else {"": self.latest}
        parts = [*((inner, model.part) for inner, model in models.items()), ("", self.optimizer)]
        digests: dict[str, str] = {}
        for inner, part in parts:
            part.write(folder / inner)
            files = part.digests() if hashed else dict.fromkeys(part.files, "")
            digests |= {Path(inner, name).as_posix(): digest for name, digest in files.items()}
        own = json.dumps([digests, [part.places for _, part in parts]]).encode()
        all_digests, all_places = zip(*map(json.loads, group.gather(own)), strict=True)
        if group.is_rank_zero:
            for (inner, part), places in zip(parts, zip(*all_places, strict=True), strict=True):
                frozen = link_bases(folder / inner, self.frozen) if part.stem == "model" else {}
                write_index(folder / inner, part.stem, _joined([frozen, *places]))
            for inner, model in models.items():
                type = self.described.type.model_copy(update={"updates": model.update})
                describe_model(folder / inner, type, self.described.path)
        return {name: digest for each in all_digests for name, digest in each.items()}


def _joined(parts: Sequence[Places]) -> Places:
    joined: Places = {}
    for places in parts:
        for name, pieces in places.items():
            joined.setdefault(name, []).extend(pieces)
    return joined
