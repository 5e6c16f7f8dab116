"""A store at a URL. Steps work in a local mirror, and files are copied to and from it.

Object stores cannot rename a folder, so the list of a folder's files is written last, and a folder
without its list does not count.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from plait.pipelines.artifacts import RECORD_FILE, Artifact, digest_json
from plait.pipelines.files import PARTIAL, link_or_copy, partial_beside
from plait.pipelines.store.folder import Store
from plait.pipelines.store.formats import Damaged, write_json
from plait.pipelines.store.heartbeat import Holder
from plait.pipelines.store.home import writable_home
from plait.pipelines.store.lease import Lease
from plait.pipelines.store.record import Inventory, Record, first_damaged, own_files
from plait.pipelines.store.volume import StoreError
from plait.pipelines.store.weight_names import base_digest

LISTING_FILE = "shelf.json"
_ADDRESS = re.compile(r"(.+://.+)/(artifacts|checkpoints)/([0-9a-f]{32})(?:/(.*))?")

Stamps = dict[str, list[int]]
"""Each file's size and time of writing. A checkpoint has digests of its own, which it checks."""


@dataclass(frozen=True)
class RemoteStore(Store):
    """A store in an object store, with a mirror on this machine."""

    held: Lease | None = None

    @property
    def root(self) -> Path:
        return writable_home() / "mirror" / digest_json(self.location)[:12]

    def holds(self, key: str) -> bool:
        """Files without a record are an upload that was cut short."""
        return RECORD_FILE in self.volume.sizes(f"artifacts/{key}")

    def sizes(self, key: str, files: Inventory) -> dict[str, int]:
        sizes = super().sizes(key, files)
        digests = {name: digest for name in files.keys() - sizes if (digest := base_digest(name))}
        holders = {digest: self.bases.find(digest) for digest in set(digests.values())}
        return sizes | {n: held.size for n, d in digests.items() if (held := holders[d])}

    def verified(self, record: Record) -> Artifact[Any]:
        folder = self.mirror(record.key, self._needed(record))
        if not (folder / RECORD_FILE).exists():
            write_json(folder / RECORD_FILE, record.model_dump())
        return self.artifact(record)

    def mirror(self, key: str, files: Inventory) -> Path:
        """The local folder, once these files of the artifact are in it and known to be whole."""
        folder = self.folder(key)
        for name in inside(files):
            self._link_base(folder / name, besides=key)
        with FileLock(self.root / "downloads" / key):
            folder.mkdir(parents=True, exist_ok=True)
            for name in inside(files):
                if first_damaged(folder, one := {name: files[name]}):
                    self.volume.download(f"artifacts/{key}/{name}", folder / name)
                    if first_damaged(folder, one):
                        self._discard(key, name)
        return folder

    @contextmanager
    def lease(self, key: str, waiting: Callable[[], None] = lambda: None) -> Iterator[Self]:
        lease = Lease(self.volume, f"leases/{key}", Holder.here())
        with super().lease(key, waiting), lease.held(waiting):
            yield replace(self, held=lease)

    def commit(self, made: Record) -> Record:
        try:
            return super().commit(made)
        except StoreError as error:
            error.hint = (
                f"the result is kept in {self.outbox(made.key)}; once the store is back, "
                "the same command on that machine uploads it"
            )
            raise

    def upload_checkpoints(self, key: str, is_own: Callable[[str], bool]) -> Stamps:
        """Send those of these files that the store lacks. They count once they are listed."""
        with self._unless_unreachable():
            self._confirm()
            folder, sent = self.checkpoints(key), self._sent_checkpoints(key)
            there, own = self._listing(key), _stamps(folder, is_own)
            for name, stamp in own.items():
                if there.get(name) != stamp:
                    self._put(folder / name, f"checkpoints/{key}/{name}", sent)
            return own

    def list_checkpoints(self, key: str, stamps: Stamps) -> None:
        """Make these files the key's checkpoints, and remove any others."""
        with self._unless_unreachable():
            self._confirm()
            target = f"checkpoints/{key}"
            self.volume.write(f"{target}/{LISTING_FILE}", {"files": stamps})
            for name in self.volume.sizes(target).keys() - stamps.keys() - {LISTING_FILE}:
                self.volume.remove(f"{target}/{name}")

    def pull_checkpoints(self, key: str, into: Path | None = None) -> None:
        folder = into or self.checkpoints(key)
        with FileLock(self.root / "downloads" / f"{key}-checkpoints"):
            there, here = self._listing(key), _stamps(folder)
            for name in inside(there):
                if here.get(name) == there[name] or self._link_base(folder / name):
                    continue
                if self.volume.download(f"checkpoints/{key}/{name}", folder / name):
                    os.utime(folder / name, ns=(there[name][1], there[name][1]))

    def drop_checkpoints(self, key: str) -> None:
        super().drop_checkpoints(key)
        self.volume.remove(f"checkpoints/{key}")

    def _send(self, folder: Path, record: Record, step_key: str) -> None:
        target, sent = f"artifacts/{record.key}", self._sent_checkpoints(step_key)
        self._confirm()
        for name in self.volume.sizes(target).keys() - record.files.keys() - {RECORD_FILE}:
            self.volume.remove(f"{target}/{name}")
        for name in record.files:
            self._put(folder / name, f"{target}/{name}", sent)
        self._confirm()
        self.volume.write(f"{target}/{RECORD_FILE}", record.model_dump())

    def _put(self, file: Path, name: str, sent: dict[int, str]) -> None:
        """No file is uploaded twice, and none that an artifact holds as a base."""
        if (digest := base_digest(name)) and self.bases.find(digest):
            return
        found = file.stat()
        twin = sent.get(found.st_ino, name)
        if twin == name or not self.volume.copy(twin, name, found.st_size):
            self.volume.upload(file, name)
        sent[found.st_ino] = name

    def _sent_checkpoints(self, key: str) -> dict[int, str]:
        """The store's name for each local file of checkpoints that it has, by inode."""
        folder, there = self.checkpoints(key), self._listing(key)
        sent = {}
        for name, stamp in _stamps(folder).items():
            with suppress(FileNotFoundError):
                if there.get(name) == stamp:
                    sent[(folder / name).stat().st_ino] = f"checkpoints/{key}/{name}"
        return sent

    def _link_base(self, file: Path, besides: str = "") -> bool:
        """Whether it is a base's file, and now here. A node downloads each base once."""
        if not (digest := base_digest(file.name)):
            return False
        if not first_damaged(file.parent, {file.name: (0, digest)}):
            return True
        if not (holder := self.bases.find(digest)) or holder.key == besides:
            return False
        source = self.mirror(holder.key, {holder.name: (holder.size, digest)}) / holder.name
        link_or_copy(source, link := partial_beside(file))
        link.replace(file)
        return True

    @contextmanager
    def _unless_unreachable(self) -> Iterator[None]:
        """Once the store has failed, this fails at once, until the lease is renewed again."""
        if self.held and self.held.unreachable.is_set():
            raise StoreError(f"the store {self.location} does not answer")
        try:
            yield
        except StoreError:
            if self.held:
                self.held.unreachable.set()
            raise

    def _listing(self, key: str) -> Stamps:
        return self.volume.read_if_whole(f"checkpoints/{key}/{LISTING_FILE}").get("files", {})

    def _confirm(self) -> None:
        if self.held:
            self.held.confirm()


def is_stored_remotely(address: str) -> bool:
    return bool(_ADDRESS.fullmatch(address))


def fetch(address: str) -> Path:
    """A local folder for a store's address, or a part of it. It need not exist, if that is gone."""
    if not (found := _ADDRESS.fullmatch(address)):
        return Path(address)
    store, key, part = RemoteStore(found[1]), found[3], found[4] or ""
    if found[2] == "checkpoints":
        # Apart from the step's own folder, which a live attempt may be writing to.
        store.pull_checkpoints(key, folder := store.root / "fetched" / key)
        return folder / part
    fields = store.describe(key)
    files = fields["files"] if fields else {}
    if fields and not part:
        files = own_files(fields["type"]["kind"], files)
    there = store.sizes(key, files)
    wanted = {name: files[name] for name in there if name in files and name.startswith(part)}
    return (store.mirror(key, wanted) if wanted else store.folder(key)) / part


def _stamps(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> Stamps:
    """A later checkpoint may be written meanwhile, and an earlier one removed."""
    stamps = {}
    for parent, _, files in os.walk(folder):
        for name in (Path(parent, file).relative_to(folder).as_posix() for file in files):
            with suppress(FileNotFoundError):
                if PARTIAL not in name and wanted(name):
                    found = (folder / name).stat()
                    stamps[name] = [found.st_size, found.st_mtime_ns]
    return stamps


def inside(names: Iterable[str]) -> Iterator[str]:
    """A list in a shared store must not be able to name a file outside its folder."""
    for name in names:
        if name.startswith("/") or ".." in name.split("/"):
            raise Damaged(f"the store lists a file outside its folder: {name}")
        yield name
