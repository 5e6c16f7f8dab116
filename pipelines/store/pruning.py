"""What a store holds, and which of it can go."""

from __future__ import annotations

import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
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
from plait.pipelines.store.uploads import LISTS, remove_upload
from plait.pipelines.store.weight_names import base_digest

_KEY = re.compile(r"[0-9a-f]{32}")
_DIGEST = re.compile(r"\b[0-9a-f]{32}(?:[0-9a-f]{32})?\b")
_AREAS = ("artifacts", "checkpoints", "shards")

Kind = Literal[
    "left over", "artifact", "upload", "trained model", "checkpoints", "user's step", "unknown"
]
"""An `artifact` is any other result of a built-in step. What is `unknown` has lost its record."""
REPRODUCIBLE: tuple[Kind, ...] = ("left over", "artifact", "upload")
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
    runs: tuple[str, ...] = ()
    """Those that have used it."""
    users: frozenset[str] = frozenset()
    """Their owners."""


class _Use(NamedTuple):
    """A run that has a step with some key."""

    run: str
    user: str | None
    when: float


def entries(store: Store) -> list[StoreEntry]:
    """The most recently used first."""
    volume, uses = store.volume, defaultdict[str, list[_Use]](list)
    for run_id, run in volume.read_all("runs"):
        use = _Use(run_id, run.get("user"), volume.modified(f"runs/{run_id}.json") or 0)
        for key in set(_keys_in(run)):
            uses[key].append(use)
    keys = {name for area in _AREAS for name in volume.names(area)}
    partials = (store.root / "artifacts").glob(f"{PARTIAL}*")
    keys |= {path.name.removeprefix(PARTIAL)[:32] for path in partials}
    found = (_entry(store, key) for key in keys if _KEY.fullmatch(key))
    held = [*(_as_used(entry, uses[entry.key]) for entry in found), *_uploads(store)]
    return sorted(held, key=lambda entry: (-entry.used, entry.key))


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


def disposable(
    store: Store, kinds: Collection[Kind], before: float, user: str | None = None
) -> list[StoreEntry]:
    """Those last used before a time and, if a user is given, by nobody else."""

    def may_go(entry: StoreEntry) -> bool:
        return entry.kind in kinds and entry.used < before and (not user or entry.users <= {user})

    return _unneeded(store, may_go)


def only_used_by(store: Store, run_id: str) -> list[StoreEntry]:
    return _unneeded(store, lambda entry: entry.runs == (run_id,))


def _unneeded(store: Store, may_go: Callable[[StoreEntry], bool]) -> list[StoreEntry]:
    """Those that may go, less what a live launch needs or a kept one points to."""
    held, live = entries(store), in_use(store)
    kept = [entry for entry in held if entry.key in live or not may_go(entry)]
    rest = [entry for entry in held if entry.key not in live and may_go(entry)]
    while kept:
        wanted = frozenset().union(*(entry.points_to for entry in kept))
        kept = [entry for entry in rest if entry.known_as & wanted]
        rest = [entry for entry in rest if not entry.known_as & wanted]
    return rest


def prune(store: Store, doomed: Iterable[StoreEntry]) -> Iterator[StoreEntry]:
    """Remove each that is still not in use, and give those that went."""
    for entry in doomed:
        if entry.kind == "upload":
            if entry.key not in in_use(store):
                remove_upload(store, entry.key)
                yield entry
            continue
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


def _as_used(entry: StoreEntry, uses: Collection[_Use]) -> StoreEntry:
    used = max([entry.used, *(use.when for use in uses)])
    users = frozenset(use.user for use in uses if use.user)
    return replace(entry, used=used, runs=tuple(use.run for use in uses), users=users)


def _uploads(store: Store) -> Iterator[StoreEntry]:
    lists = dict(store.volume.read_all(LISTS))
    sizes = {key: {d: size for size, d in each["files"].values()} for key, each in lists.items()}
    listed = Counter(digest for files in sizes.values() for digest in files)
    for key, files in sizes.items():
        links = tuple(Link(digest, size, listed[digest]) for digest, size in files.items())
        used, named = store.volume.modified(f"{LISTS}/{key}.json") or 0, min(lists[key]["files"])
        yield StoreEntry(key, "upload", named, links, used, users=frozenset([lists[key]["user"]]))


def _entry(store: Store, key: str) -> StoreEntry:
    volume = store.volume
    files = {
        f"{area}/{key}/{name}": size
        for area in _AREAS
        for name, size in volume.sizes(f"{area}/{key}").items()
    }
    local = list((store.root / "artifacts").glob(f"{PARTIAL}{key}-*/**/*"))
    if volume.is_folder:
        links = tuple(links_of([*local, *(store.root / name for name in files)]))
    else:
        links = (*links_of(local), *(Link(name, size) for name, size in files.items()))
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


def links_of(paths: Iterable[Path]) -> Iterator[Link]:
    for path in paths:
        with suppress(FileNotFoundError):  # A live step has just renamed it.
            if not path.is_dir():
                found = path.lstat()
                yield Link((found.st_dev, found.st_ino), found.st_size, found.st_nlink)


def _keys_of_run(store: Store, run_id: str) -> list[str]:
    return _keys_in(store.volume.read_if_whole(f"runs/{run_id}.json"))


def _keys_in(run: dict[str, Any]) -> list[str]:
    return [step["key"] for step in run.get("steps", {}).values() if "key" in step]
