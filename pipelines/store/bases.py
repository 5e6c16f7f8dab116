"""Which artifact holds each file of weights, so that a model made of another stores it no more.

In a folder, the later model links to the file. At a URL, it only names it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from plait.pipelines.artifacts import RECORD_FILE
from plait.pipelines.store.record import Record, own_files
from plait.pipelines.store.volume import Volume
from plait.pipelines.store.weight_names import belongs_to


class BaseFile(NamedTuple):
    """An artifact, and its name for a file."""

    key: str
    name: str
    size: int


@dataclass(frozen=True)
class Bases:
    """The folder `bases` of a store."""

    volume: Volume
    pin: Callable[[str], None]

    def named(self, digest: str) -> BaseFile | None:
        fields = self.volume.read_if_whole(f"bases/{digest}.json")
        return BaseFile(**fields) if fields else None

    def find(self, digest: str) -> BaseFile | None:
        """It is pinned before it is looked for, so that pruning cannot take it afterwards."""
        if not (base := self.named(digest)):
            return None
        self.pin(base.key)
        record = self.volume.read_if_whole(f"artifacts/{base.key}/{RECORD_FILE}")
        whole = self.volume.sizes(f"artifacts/{base.key}").get(base.name) == base.size
        return base if record and whole and record.get("damaged") != base.name else None

    def offer(self, record: Record, present: Collection[str]) -> None:
        """Make a stored artifact the holder of those of its weights that have none."""
        for name, (size, digest) in own_files(record.type.kind, record.files).items():
            is_weights = belongs_to("model", name.rpartition("/")[2]) and not name.endswith(".json")
            if is_weights and name in present and not self.find(digest):
                self.volume.write(
                    f"bases/{digest}.json", BaseFile(record.key, name, size)._asdict()
                )

    def withdraw(self, key: str) -> None:
        for digest, fields in list(self.volume.read_all("bases")):
            if fields["key"] == key:
                self.volume.remove(f"bases/{digest}.json")
