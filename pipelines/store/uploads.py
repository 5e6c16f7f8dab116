"""Files from outside that the store carries to every node, such as a job's large inputs.

Each is kept once, under its digest. An upload is a list that gives some of them names.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from plait.errors import InputError
from plait.ops.schema import Config
from plait.pipelines.artifacts import digest_json
from plait.pipelines.files import link_or_copy, partial_beside
from plait.pipelines.store import Store, store_at
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.formats import Damaged
from plait.pipelines.store.record import Inventory
from plait.pipelines.store.remote import inside

LISTS, FILES, _FOLDERS = "uploads/lists", "uploads/files", "uploads/folders"
_TRANSFERS = 8


class Upload(Config):
    """Where a list of files is."""

    store: str
    key: str

    @staticmethod
    def of(
        files: Mapping[str, Path],
        store: Store,
        user: str,
        announce: Callable[[int], object] = lambda size: None,
    ) -> Upload:
        """Send those that the store lacks, after telling `announce` how many bytes that is."""
        listed = {name: (file.stat().st_size, known_digest(file)) for name, file in files.items()}
        key = digest_json([user, listed])[:32]
        # The list comes first, so that pruning spares its files.
        store.volume.write(f"{LISTS}/{key}.json", {"user": user, "files": listed})
        held = store.volume.sizes(FILES)
        lacking = {d: files[name] for name, (size, d) in listed.items() if held.get(d) != size}
        announce(sum(file.stat().st_size for file in lacking.values()))
        with ThreadPoolExecutor(_TRANSFERS) as pool:
            list(pool.map(lambda digest: _send(store, lacking[digest], digest), lacking))
        return Upload(store=store.location, key=key)

    def files(self) -> Inventory:
        """None are left once it has been pruned."""
        listed = store_at(self.store).volume.read(f"{LISTS}/{self.key}.json")
        return listed["files"] if listed else {}

    def folder(self) -> Path:
        """On this machine, with all of its files."""
        self.link_into(folder := store_at(self.store).root / _FOLDERS / self.key)
        return folder

    def link_into(self, folder: Path, names: Collection[str] | None = None) -> None:
        """Give `folder` these files, or all. A machine downloads each of them once."""
        store, files = store_at(self.store), self.files()
        if not files:
            raise InputError(f"{self.store} does not have the upload {self.key}", place="store")

        def bring(name: str) -> None:
            source, link = _local(store, files[name][1]), partial_beside(folder / name)
            try:
                link.hardlink_to(source)
            except OSError:  # Another file system, to which a corpus is not worth copying.
                link.symlink_to(source)
            link.replace(folder / name)

        wanted = inside(files if names is None else names)
        with ThreadPoolExecutor(_TRANSFERS) as pool:
            list(pool.map(bring, [name for name in wanted if not (folder / name).exists()]))


def remove_upload(store: Store, key: str) -> None:
    """With those of its files that no other upload lists."""
    files = Upload(store=store.location, key=key).files()
    store.volume.remove(f"{LISTS}/{key}.json")
    shutil.rmtree(store.root / _FOLDERS / key, ignore_errors=True)
    others = store.volume.read_all(LISTS)
    kept = {digest for _, other in others for _, digest in other["files"].values()}
    for digest in inside({digest for _, digest in files.values()} - kept):
        store.volume.remove(f"{FILES}/{digest}")
        (store.root / FILES / digest).unlink(missing_ok=True)


def _send(store: Store, file: Path, digest: str) -> None:
    if store.volume.is_folder:
        partial = partial_beside(target := store.root / FILES / digest)
        link_or_copy(file, partial, shared=False)
        partial.replace(target)
    else:
        store.volume.upload(file, f"{FILES}/{digest}")


def _local(store: Store, digest: str) -> Path:
    (name,) = inside([f"{FILES}/{digest}"])
    file = store.root / name
    if not store.volume.is_folder:
        with FileLock(store.root / "downloads" / digest):
            if not file.exists():
                store.volume.download(name, file)
    if not (file.exists() and known_digest(file) == digest):
        store.volume.remove(name)
        file.unlink(missing_ok=True)
        hint = "give the command again, which sends it anew"
        raise Damaged(f"{store.volume.address(name)} is missing or damaged", hint=hint)
    return file
