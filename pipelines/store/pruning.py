"""What a store holds, and which of it can go."""

from __future__ import annotations

import json
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, get_args

from plait.pipelines.artifacts import RECORD_FILE
from plait.pipelines.files import PARTIAL
from plait.pipelines.step import all_steps
from plait.pipelines.store.folder import Store
from plait.pipelines.store.launches import presences
from plait.pipelines.store.record import Record
from plait.pipelines.store.remote import LISTING_FILE
from plait.pipelines.store.shards import drop_shards
from plait.pipelines.store.weight_names import base_digest

_KEY = re.compile(r"[0-9a-f]{32}")
_DIGEST = re.compile(r"\b[0-9a-f]{32}(?:[0-9a-f]{32})?\b")
_AREAS = ("artifacts", "checkpoints", "shards")

Kind = Literal["left over", "artifact", "trained model", "checkpoints", "user's step", "unknown"]
"""An `artifact` is any other result of a built-in step. What is `unknown` has lost its record."""
REPRODUCIBLE: tuple[Kind, ...] = ("left over", "artifact")
MODELS: tuple[Kind, ...] = ("trained model", "checkpoints")
EVERYTHING: tuple[Kind, ...] = get_args(Kind)


class Link(NamedTuple):
    """One name of a file. The file takes room for as long as any of its `names` is left."""

    file: object
    size: int
    names: int = 1


@dataclass(frozen=True)
class StoreEntry:
    """All that is stored under one key."""

    key: str
    kind: Kind
    op: str
    links: tuple[Link, ...]
    used: float
    """When it was last written or a run last used it."""
    known_as: frozenset[str] = frozenset()
    """The digests by which another artifact may point to it."""
    points_to: frozenset[str] = frozenset()


def entries(store: Store) -> list[StoreEntry]:
    """The most recently used first."""
    volume, used = store.volume, dict[str, float]()
    for name in volume.names("runs"):
        when = volume.modified(f"runs/{name}") or 0
        for key in _keys_of_run(store, name.removesuffix(".json")):
            used[key] = max(used.get(key, 0), when)
    keys = {name for area in _AREAS for name in volume.names(area)}
    partials = (store.root / "artifacts").glob(f"{PARTIAL}*")
    keys |= {path.name.removeprefix(PARTIAL)[:32] for path in partials}
    found = (_entry(store, key) for key in keys if _KEY.fullmatch(key))
    dated = (replace(entry, used=max(entry.used, used.get(entry.key, 0))) for entry in found)
    return sorted(dated, key=lambda entry: (-entry.used, entry.key))


def size_of(held: Iterable[StoreEntry]) -> int:
    """The room that they take. A file that several share counts once."""
    return sum({link.file: link.size for entry in held for link in entry.links}.values())


def freed_by(removed: Iterable[StoreEntry]) -> list[int]:
    """The room that comes free as each goes in turn. A file's last name takes it along."""
    gone, freed = Counter[object](), []
    for entry in removed:
        gone.update(link.file for link in entry.links)
        last = {link.file: link.size for link in entry.links if gone[link.file] >= link.names}
        freed.append(sum(last.values()))
    return freed


def in_use(store: Store) -> set[str]:
    """The keys that live launches need, and the models that MLflow has yet to be sent."""
    keys: set[str] = set()
    for presence in presences(store):
        if presence.is_alive(store):
            keys.update(store.volume.names(presence.folder), presence.mentions)
            keys.update(key for run in presence.mentions for key in _keys_of_run(store, run))
    for name in store.volume.sizes("spool"):
        keys.update(store.volume.read_if_whole(f"spool/{name}").get("artifacts", ()))
    return keys


def disposable(store: Store, kinds: Collection[Kind], before: float) -> list[StoreEntry]:
    """Those last used before a time, less what a live launch needs or a kept one points to."""
    held, live = entries(store), in_use(store)
    kept = [e for e in held if e.key in live or e.kind not in kinds or e.used >= before]
    rest = [entry for entry in held if entry not in kept]
    while kept:
        wanted = frozenset().union(*(entry.points_to for entry in kept))
        kept = [entry for entry in rest if entry.known_as & wanted]
        rest = [entry for entry in rest if not entry.known_as & wanted]
    return rest


def prune(store: Store, doomed: Iterable[StoreEntry]) -> Iterator[StoreEntry]:
    """Remove each that is still not in use, and give those that went."""
    for entry in doomed:
        with suppress(Busy), store.lease(entry.key, give_way):
            if _entry(store, entry.key).kind == entry.kind and _remove(store, entry):
                yield entry


class Busy(Exception):
    """A step is at work under the key."""


def give_way() -> NoReturn:
    raise Busy


def _remove(store: Store, entry: StoreEntry) -> bool:
    """A launch pins a key and then looks for it. This hides it and then looks for pins.

    So either the launch misses, and waits for the lease, or its pin is seen here.
    """
    key = entry.key
    record, fields = f"artifacts/{key}/{RECORD_FILE}", store.recorded(key)
    store.volume.remove(record)
    if key in in_use(store):
        if fields:
            store.volume.write(record, fields)
        return False
    store.volume.remove(f"artifacts/{key}")
    store.bases.withdraw(key)
    drop_shards(store, key)
    for folder in ("indexes", "courses"):
        for name in store.volume.names(folder):
            if name.startswith(key):
                store.volume.remove(f"{folder}/{name}")
    if entry.kind != "left over":  # Of an upload that was cut short, this machine has the whole.
        store.drop_checkpoints(key)
        for copy in (store.folder(key), store.outbox(key), store.root / "fetched" / key):
            shutil.rmtree(copy, ignore_errors=True)
    return True


def _entry(store: Store, key: str) -> StoreEntry:
    volume = store.volume
    files = {
        f"{area}/{key}/{name}": size
        for area in _AREAS
        for name, size in volume.sizes(f"{area}/{key}").items()
    }
    local = list((store.root / "artifacts").glob(f"{PARTIAL}{key}-*/**/*"))
    if volume.is_folder:
        links = tuple(_links([*local, *(store.root / name for name in files)]))
    else:
        links = (*_links(local), *(Link(name, size) for name, size in files.items()))
    written = (volume.modified(max(files)) if files else None) or 0
    record = store.recorded(key)
    kind = _kind(record) if record else "unknown" if store.holds(key) else "left over"
    if kind in REPRODUCIBLE and any(name.startswith("checkpoints/") for name in files):
        kind = "checkpoints"
    listed = volume.read_if_whole(f"checkpoints/{key}/{LISTING_FILE}").get("files", {})
    names = [*files, *listed, *record.get("files", {})]
    bases = frozenset(filter(None, map(base_digest, names)))
    if not record:
        return StoreEntry(key, kind, "", links, written, points_to=bases)
    known_as = {key}
    for name, (_, digest) in record["files"].items():
        if not base_digest(name) or ((base := store.bases.named(digest)) and base.key == key):
            known_as.add(digest)
    with suppress(ValueError):  # Of a user's kind, or damaged.
        known_as.add(Record.model_validate(record).digest)
    points_to = bases | frozenset(_DIGEST.findall(json.dumps(record["type"])))
    return StoreEntry(
        key, kind, record["parts"]["op"], links, written, frozenset(known_as), points_to
    )


def _kind(record: dict[str, Any]) -> Kind:
    step = all_steps().get(record["parts"]["op"])
    if not (step and step.__module__.startswith("plait.")):
        return "user's step"
    type = record["type"]
    return "trained model" if type["kind"] == "model" and type.get("updates") else "artifact"


def _links(paths: Iterable[Path]) -> Iterator[Link]:
    for path in paths:
        with suppress(FileNotFoundError):  # A live step has just renamed it.
            if not path.is_dir():
                found = path.lstat()
                yield Link((found.st_dev, found.st_ino), found.st_size, found.st_nlink)


def _keys_of_run(store: Store, run_id: str) -> list[str]:
    steps = store.volume.read_if_whole(f"runs/{run_id}.json").get("steps", {})
    return [step["key"] for step in steps.values() if "key" in step]
