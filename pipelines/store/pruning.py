"""What a store holds, and which of it can go."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from plait.pipelines.artifacts import RECORD_FILE
from plait.pipelines.files import PARTIAL, Damaged
from plait.pipelines.store.folder import Store
from plait.pipelines.store.launches import presences
from plait.pipelines.store.record import content_digest

_KEY = re.compile(r"[0-9a-f]{32}")
_DIGEST = re.compile(r"\b[0-9a-f]{32}(?:[0-9a-f]{32})?\b")
_SHELVES = ("artifacts", "checkpoints")

Kind = Literal["trained model", "checkpoints", "artifact", "left over"]


@dataclass(frozen=True)
class Entry:
    """All that is stored under one key."""

    key: str
    kind: Kind
    op: str
    size: int
    used: float
    """When it was last written or a run last used it."""
    known_as: frozenset[str] = frozenset()
    """The digests by which another artifact may point to it."""
    points_to: frozenset[str] = frozenset()


def entries(store: Store) -> list[Entry]:
    """The most recently used first."""
    volume, used = store.volume, dict[str, float]()
    for name in volume.names("runs"):
        when = volume.modified(f"runs/{name}") or 0
        for key in _keys_of_run(store, name.removesuffix(".json")):
            used[key] = max(used.get(key, 0), when)
    keys = {name for shelf in _SHELVES for name in volume.names(shelf)}
    partials = (store.root / "artifacts").glob(f"{PARTIAL}*")
    keys |= {path.name.removeprefix(PARTIAL)[:32] for path in partials}
    found = (_entry(store, key) for key in keys if _KEY.fullmatch(key))
    dated = (replace(entry, used=max(entry.used, used.get(entry.key, 0))) for entry in found)
    return sorted(dated, key=lambda entry: (-entry.used, entry.key))


def in_use(store: Store) -> set[str]:
    """The keys that live launches need."""
    keys: set[str] = set()
    for presence in presences(store):
        if presence.is_alive(store):
            keys.update(store.volume.names(presence.folder), presence.mentions)
            keys.update(key for run in presence.mentions for key in _keys_of_run(store, run))
    return keys


def disposable(store: Store, *, models: bool, before: float) -> list[Entry]:
    """Those last used before a time, less what a live launch needs or a kept one points to."""
    held, live = entries(store), in_use(store)
    precious = () if models else ("trained model", "checkpoints")
    kept = [e for e in held if e.key in live or e.kind in precious or e.used >= before]
    rest = [entry for entry in held if entry not in kept]
    while kept:
        wanted = frozenset().union(*(entry.points_to for entry in kept))
        kept = [entry for entry in rest if entry.known_as & wanted]
        rest = [entry for entry in rest if not entry.known_as & wanted]
    return rest


def prune(store: Store, doomed: Iterable[Entry]) -> Iterator[Entry]:
    """Remove each that is still not in use, and give those that went."""
    for entry in doomed:
        with suppress(_Busy), store.lease(entry.key, _give_way):
            if _entry(store, entry.key).kind == entry.kind and _remove(store, entry.key):
                yield entry


class _Busy(Exception):
    """A step is at work under the key."""


def _give_way() -> NoReturn:
    raise _Busy


def _remove(store: Store, key: str) -> bool:
    """A launch pins a key and then looks for it. This hides it and then looks for pins.

    So either the launch misses, and waits for the lease, or its pin is seen here.
    """
    record, fields = f"artifacts/{key}/{RECORD_FILE}", store.describe(key)
    store.volume.remove(record)
    if key in in_use(store):
        if fields:
            store.volume.write(record, fields)
        return False
    store.volume.remove(f"artifacts/{key}")
    store.drop_checkpoints(key)
    for copy in (store.folder(key), store.root / "fetched" / key):  # A URL's, on this machine.
        shutil.rmtree(copy, ignore_errors=True)
    return True


def _entry(store: Store, key: str) -> Entry:
    volume = store.volume
    files = {
        f"{shelf}/{key}/{name}": size
        for shelf in _SHELVES
        for name, size in volume.sizes(f"{shelf}/{key}").items()
    }
    partials = (store.root / "artifacts").glob(f"{PARTIAL}{key}-*/**/*")
    size = sum(files.values())
    with suppress(FileNotFoundError):  # A live step has just renamed it.
        size += sum(path.stat().st_size for path in partials if path.is_file())
    written = (volume.modified(max(files)) if files else None) or 0
    if not (record := store.describe(key)):
        saved = any(name.startswith("checkpoints/") for name in files)
        return Entry(key, "checkpoints" if saved else "left over", "", size, written)
    type: dict[str, Any] = record["type"]
    digests = (digest for _, digest in record["files"].values())
    return Entry(
        key,
        "trained model" if type["kind"] == "model" and type.get("updates") else "artifact",
        record["parts"]["op"],
        size,
        written,
        known_as=frozenset({key, content_digest(type, record["files"]), *digests}),
        points_to=frozenset(_DIGEST.findall(json.dumps(type))),
    )


def _keys_of_run(store: Store, run_id: str) -> list[str]:
    with suppress(Damaged):
        if run := store.volume.read(f"runs/{run_id}.json"):
            return [step["key"] for step in run["steps"].values() if "key" in step]
    return []
