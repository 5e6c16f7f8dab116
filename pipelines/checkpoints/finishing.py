"""Makes a training's output of its last state, and of the earlier checkpoints that stay."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from plait.backends.process_group import ProcessGroup
from plait.pipelines.checkpoints.checkpoint import Checkpoint, staying, write_marker
from plait.pipelines.checkpoints.contents import Contents
from plait.pipelines.context import Context
from plait.pipelines.files import link_or_copy
from plait.pipelines.models import weights
from plait.pipelines.models.weights import open_weights, weight_files, write_weights
from plait.pipelines.store.checkpoint_names import KEPT, checkpoints_in, name_for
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
        kept = [*checkpoints_in(context.output / KEPT), final]
        for note in self._notes:
            context.note(note)
        context.record(checkpoints=sorted(kept))
        if self.milestones:
            context.record(milestones=sorted(self.milestones))
        if missed := sorted(set(self.milestones) - set(kept)):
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
        final = self.contents.position.update
        folders = filter(None, (self.context.inherited, self.context.checkpoints))
        found = {n: p for each in folders for n, p in checkpoints_in(each).items() if n < final}
        for update in staying(found, self.keep - 1, self.milestones):
            try:
                Checkpoint.open(found[update]).copy_to(
                    self.context.output / KEPT / name_for(update)
                )
            except Damaged as error:
                self._notes.append(f"not keeping a checkpoint: {error}")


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
