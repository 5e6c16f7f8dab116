"""Writes a training's checkpoints while it goes on. It waits only for a copy to the host.

Every worker makes the same calls, and writes and uploads its own part.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from plait.backends.background import Background, patiently
from plait.backends.interpreter import Array
from plait.backends.learner import Learner
from plait.errors import StepError
from plait.ops.lazy import Weights
from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.checkpoint import Position, staying, write_marker
from plait.pipelines.checkpoints.contents import Contents, Snapshot
from plait.pipelines.checkpoints.finishing import STAGED, Finishing, upload
from plait.pipelines.checkpoints.parts import Part
from plait.pipelines.checkpoints.series import Series
from plait.pipelines.context import Context
from plait.pipelines.files import PARTIAL, discard, publish
from plait.pipelines.models.model import Model
from plait.pipelines.store.checkpoint_names import checkpoints_in, name_for, own_checkpoints_in
from plait.pipelines.store.run_model import BEST


@dataclass
class BestModel:
    """The weights with the best validation score so far. The next checkpoint writes them."""

    snapshot: Snapshot | None = None
    score: float | None = None
    stale: int = 0
    """Evaluations since."""


@dataclass
class CheckpointWriter:
    """Writes the checkpoints along the way, and the last one as the step's output."""

    context: Context
    learner: Learner
    described: Artifact[Model]
    frozen: Weights
    """They are in files that each checkpoint links to. Only rank 0 need be able to read them."""
    end: Position
    keep: int
    milestones: Collection[int]
    branch_points: Collection[int]
    """Updates whose checkpoints stay as milestones do, for other trainings to go on from."""
    threads: int | None
    latest: Path | None
    """The newest one, which at first is the one that training goes on from."""

    def __enter__(self) -> Self:
        team, checkpoints = self.context.team, self.context.checkpoints
        self.best = BestModel()
        self._writing, self._uploading = Background(team), Background(team)
        self._staying: set[int] = set()
        self._in_transit: set[int] = set()
        self._upload_due = False
        if checkpoints:
            for left_over in (*checkpoints.glob(f"{PARTIAL}*"), checkpoints / STAGED):
                discard(left_over)
        self._partial = PARTIAL + team.gather(uuid.uuid4().hex[:8].encode())[0].decode()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """After an error, several workers may no longer be in step, and so cannot finish."""
        alone = self.context.team.size == 1
        try:
            if error and alone and not isinstance(error, KeyboardInterrupt):
                with suppress(Exception):
                    self.wait()
        finally:
            self._writing.abandon()
            self._uploading.abandon()
            if alone and self.context.checkpoints:
                discard(self.context.checkpoints / self._partial)

    def keep_as_best(self, arrays: Mapping[str, Array], update: int, score: float) -> None:
        self.best = BestModel()  # The host need not hold two.
        self.best.score = score if math.isfinite(score) else None
        self.best.snapshot = self._snapshot(arrays, update)

    def save(self, update: int, series: Series, validation_due: bool) -> None:
        """If the checkpoint before is still being written, this waits for it, but for no upload."""
        checkpoints = self.context.checkpoints
        assert checkpoints
        self._writing.wait()
        self.poll()
        unfinished = {"update": update, "threads": self.threads, "validation_due": validation_due}
        contents = self._contents(self.end.model_copy(update=unfinished))
        earlier = (n for n in own_checkpoints_in(checkpoints) if n < update)
        lasting = [*self.milestones, *self.branch_points]
        self._staying = staying([*earlier, update], self.keep, lasting)
        spared = self._staying | self._in_transit
        self._writing.start(partial(self._write, checkpoints, contents, series.copy(), spared))
        self._upload_due = bool(self.context.mirror)

    def poll(self) -> bool:
        """Move the writing and the uploads along, and say whether all are done.

        Checkpoints that are superseded during a long upload are never sent.
        """
        written, uploaded = self._writing.poll(), self._uploading.poll()
        if uploaded:
            self._in_transit = set()
        if written and uploaded and self._upload_due:
            self._upload_due, self._in_transit = False, self._staying
            folders = [name_for(update) for update in self._staying]
            self._uploading.start(partial(upload, self.context, self._uploading, folders))
            return False
        return written and uploaded

    def wait(self) -> None:
        while not self.poll():
            self._writing.wait()
            self._uploading.wait()

    def finish(self, update: int) -> None:
        self.end = self.end.model_copy(update={"update": update})  # Patience may have run out.
        self.wait()
        contents = self._contents(self.end)
        finishing = Finishing(
            self.context, contents, self.keep, self.milestones, self.branch_points
        )
        patiently(self.context.team, lambda group: self._check_finite(contents))
        patiently(self.context.team, finishing.run)
        finishing.report()

    def diverged(self, message: str, way_out: str | None = None) -> StepError:
        kept = f"; the last good checkpoint is {self.latest}" if self.latest else ""
        return StepError(message, hint=(way_out or "lower optimizer.lr, or set train.clip") + kept)

    def _snapshot(self, arrays: Mapping[str, Array], update: int) -> Snapshot:
        moved = {n: arrays[n] for n in self.learner.graph.variables if n not in self.frozen}
        backend, team = self.learner.backend, self.context.team
        return Snapshot(
            update, Part(backend, moved, team, "model", beside_frozen=bool(self.frozen))
        )

    def _contents(self, position: Position) -> Contents:
        arrays, best = self.learner.state(), self.best.snapshot
        is_best = best and best.update == position.update
        latest = best if best and is_best else self._snapshot(arrays, position.update)
        slots = {name: arrays[name] for name in self.learner.update.graph.variables}
        optimizer = Part(self.learner.backend, slots, self.context.team, "optimizer")
        scored = {"best_score": self.best.score, "stale": self.best.stale}
        position = position.model_copy(update=scored)
        return Contents(self.described, self.frozen, position, latest, optimizer, best)

    def _check_finite(self, contents: Contents) -> None:
        for update, part in filter(None, (contents.best, contents.latest)):
            if name := part.first_not_finite(self.learner.graph.trainable):
                raise self.diverged(f"{name} is not finite after update {update}")

    def _write(
        self, checkpoints: Path, contents: Contents, series: Series, spared: Collection[int]
    ) -> None:
        """Workers on other nodes may each have a copy of the folder. Whoever made it renames it."""
        self._check_finite(contents)
        group, folder = self._writing, checkpoints / self._partial
        target, is_maker = checkpoints / name_for(contents.position.update), False
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            is_maker = True
        digests = contents.write(folder, group, hashed=True)
        if group.is_rank_zero:
            series.save(folder)
            write_marker(folder, contents.position, digests)
        group.gather(b"")
        if is_maker:
            publish(folder, target)
            for update, path in checkpoints_in(checkpoints).items():
                if update not in spared:
                    discard(path)
        if contents.best:
            contents.best.part.folder = target / BEST
        self.latest = target
