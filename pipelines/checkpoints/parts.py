"""One worker's part of a checkpoint: copied to the host at once, and written later."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from plait.backends.interface import Backend, Shard
from plait.backends.interpreter import Array
from plait.backends.process_group import ProcessGroup
from plait.pipelines.artifacts import digest_file
from plait.pipelines.files import flush, link_or_copy
from plait.pipelines.models import weights
from plait.pipelines.models.weights import Places, write_blocks
from plait.pipelines.store.weight_names import Stem


class Part:
    """This worker's shards of some variables. It is written once, and linked to from then on."""

    def __init__(
        self,
        backend: Backend,
        arrays: Mapping[str, Array],
        team: ProcessGroup,
        stem: Stem,
        *,
        beside_frozen: bool = False,
    ) -> None:
        """Arrays that every worker has are dealt out, a file's worth to each in turn."""
        self.stem, self._shards = stem, dict[str, list[Shard]]()
        dealt, divided = 0, False
        for name in sorted(arrays):
            if (shards := backend.own_shards(array := arrays[name])) is not None:
                self._shards[name], divided = shards, True
                continue
            if dealt // weights.SHARD_BYTES % team.size == team.rank:
                self._shards[name] = [Shard((0,) * array.ndim, backend.fetch(array))]
            dealt += array.nbytes
        is_all = not (divided or beside_frozen) and dealt <= weights.SHARD_BYTES
        self._rank = None if is_all and team.is_rank_zero else team.rank
        self.places: Places = {}
        self.folder: Path | None = None
        """Where its files are, once it has been written."""
        self._digests: dict[str, str] = {}

    @property
    def files(self) -> set[str]:
        return {file for pieces in self.places.values() for file, _, _ in pieces}

    def first_not_finite(self, names: Collection[str]) -> str | None:
        for name in filter(self._shards.__contains__, names):
            for _, array in self._shards[name]:
                if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
                    return name
        return None

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        if self.folder:
            for name in self.files:
                link_or_copy(self.folder / name, folder / name)
        else:
            self.places = write_blocks(folder, self.stem, self._shards, self._rank)
            self._shards = {}
        for name in self.files:
            flush(folder / name)
        self.folder = folder

    def digests(self) -> dict[str, str]:
        assert self.folder
        for name in self.files - self._digests.keys():
            self._digests[name] = digest_file(self.folder / name)
        return self._digests
