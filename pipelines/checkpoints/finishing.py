"""Makes a training's output of its last state, and of the earlier checkpoints that stay."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from plait.backends.process_group import ProcessGroup
from plait.pipelines.checkpoints.checkpoint import Checkpoint, staying, write_marker
from plait.pipelines.checkpoints.contents import Contents
from plait.pipelines.context import Context
from plait.pipelines.files import link_or_copy, replace_with_link
from plait.pipelines.models import weights
from plait.pipelines.models.weights import open_weights, weight_files, write_weights
from plait.pipelines.store.checkpoint_names import (
    KEPT,
    checkpoints_in,
    name_for,
    own_checkpoints_in,
)
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.formats import Damaged
from plait.pipelines.store.run_model import BEST
from plait.pipelines.store.volume import StoreError
from plait.pipelines.store.weight_names import Stem, base_digest, writer_of

STAGED = "final"
"""Where several workers put their parts of the output, since only rank 0 has that folder."""


def upload(context: Context, group: ProcessGroup, folders: Collection[str]) -> bool:
    """Collective. Each worker sends its own files of those folders of `context.checkpoints`."""

    def is_own(path: str) -> bool:
        return path.partition("/")[0] in folders and writer_of(path) % group.size == group.rank

    assert context.mirror
    return context.mirror.push(group, is_own)


@dataclass
class Finishing:
    """The work of a training's end, which may take long on any worker."""

    context: Context
    contents: Contents
    keep: int
    milestones: Collection[int]
    branch_points: Collection[int]
    _notes: list[str] = field(default_factory=list)

    def run(self, group: ProcessGroup) -> None:
        output = self.context.output
        if group.size == 1:
            self.contents.write(output, group, hashed=False)
        else:
            self._collect(group)
        if group.is_rank_zero:
            write_marker(output, self.contents.position, {})
            self._keep_earlier()

    def report(self) -> None:
        context, final = self.context, self.contents.position.update
        kept = {*checkpoints_in(context.output / KEPT), final}
        for note in self._notes:
            context.note(note)
        context.record(checkpoints=sorted(kept))
        if self.milestones:
            context.record(milestones=sorted(self.milestones))
        if missed := sorted(set(self.milestones) - kept):
            context.note(
                "checkpoint.milestones: there is no checkpoint of update "
                f"{', '.join(map(str, missed))}, which this training did not pass with it set"
            )

    def _collect(self, group: ProcessGroup) -> None:
        """Parts that were written on other nodes come to rank 0 through the store."""
        checkpoints = self.context.checkpoints
        assert checkpoints
        (staged := checkpoints / STAGED).mkdir(parents=True, exist_ok=True)
        files = self.contents.write(staged, group, hashed=False)
        earlier = checkpoints_in(checkpoints).values()
        lacks_any = not all((staged / name).exists() for name in files)
        elsewhere = lacks_any or any(map(Checkpoint.lacks_files, earlier))
        if group.broadcast(b"?" * elsewhere) and self.context.mirror:
            if not upload(self.context, group, [STAGED, *(path.name for path in earlier)]):
                hint = "once it is back, the same command goes on from the last checkpoint"
                raise StoreError("the store is down, so the workers' parts cannot meet", hint=hint)
            if group.is_rank_zero:
                self.context.mirror.pull()
        if group.is_rank_zero:
            for inner in ("", BEST) if self.contents.best else ("",):
                _take(staged / inner, self.context.output / inner)

    def _keep_earlier(self) -> None:
        """The folder of checkpoints goes once the step has ended, so the artifact links to them."""
        final, output = self.contents.position.update, self.context.output
        folders = list(filter(None, (self.context.inherited, self.context.checkpoints)))
        found = {n: path for each in folders for n, path in checkpoints_in(each).items()}
        earlier = [n for each in folders for n in own_checkpoints_in(each) if n < final]
        branch_points = found.keys() & self.branch_points
        for update in sorted(staying({*earlier}, self.keep - 1, self.milestones) | branch_points):
            try:
                checkpoint = Checkpoint.open(found[update])
            except Damaged as error:
                self._notes.append(f"not keeping a checkpoint: {error}")
                continue
            if update == final:
                _share_files(output, checkpoint)
            checkpoint.copy_to(output / KEPT / name_for(update))


def _share_files(output: Path, twin: Checkpoint) -> None:
    """A branch point at the last update has the same weights, and so takes next to no room."""
    files = {digest: twin.path / name for name, digest in twin.digests.items()}
    for file in [*output.glob("*.safetensors"), *output.glob(f"{BEST}/*.safetensors")]:
        if not base_digest(file.name) and (same := files.get(known_digest(file))):
            replace_with_link(file, same)


def _take(staged: Path, output: Path) -> None:
    """What fits one shard becomes one, so that a small model's files do not tell its workers."""
    output.mkdir(exist_ok=True)
    names = {file.name for file in staged.iterdir() if file.is_file()}
    stem: Stem
    for stem in ("model", "optimizer"):
        files = weight_files(names, stem)
        own = [name for name in files if not base_digest(name)]
        small = sum((staged / name).stat().st_size for name in own) <= weights.SHARD_BYTES
        if small and any(map(writer_of, own)):
            write_weights(output, open_weights(staged, stem=stem), stem)
            names -= set(files)
    for name in names:
        link_or_copy(staged / name, output / name)
