"""A store at a URL has no links. A model there names a base's file, and another artifact has it."""

from __future__ import annotations

from typing import NamedTuple

from plait.pipelines.artifacts import RECORD_FILE
from plait.pipelines.store.folder import Store
from plait.pipelines.store.record import Record, own_files
from plait.pipelines.store.weight_names import belongs_to


class BaseFile(NamedTuple):
    """An artifact, and its name for a file."""

    key: str
    name: str
    size: int


def holder_of(store: Store, digest: str) -> BaseFile | None:
    """It is pinned before it is looked for, so that pruning cannot take it afterwards."""
    if not (fields := store.volume.read_if_whole(f"bases/{digest}.json")):
        return None
    holder = BaseFile(**fields)
    store.pin(holder.key)
    sizes = store.volume.sizes(f"artifacts/{holder.key}")
    whole = RECORD_FILE in sizes and sizes.get(holder.name) == holder.size
    return holder if whole and store.recorded(holder.key).get("damaged") != holder.name else None


def offer_as_bases(store: Store, record: Record, uploaded: set[str]) -> None:
    """Let later models point to those of an artifact's weights that no other holds."""
    if record.type.kind != "model":
        return
    for name, (size, digest) in own_files("model", record.files).items():
        is_weights = belongs_to("model", name.rpartition("/")[2]) and not name.endswith(".json")
        if is_weights and name in uploaded and not holder_of(store, digest):
            store.volume.write(f"bases/{digest}.json", BaseFile(record.key, name, size)._asdict())
