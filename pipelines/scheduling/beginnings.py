"""Finds, among the store's checkpoints, those that a training would pass through."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plait.pipelines.artifacts import digest_json
from plait.pipelines.course import Course
from plait.pipelines.files import link_or_copy, new_folder
from plait.pipelines.planning.cache import CacheKey
from plait.pipelines.store import Store
from plait.pipelines.store.checkpoint_names import BORROWED, KEPT, name_for, updates_among
from plait.pipelines.store.formats import Damaged, NewerFormat
from plait.pipelines.store.remote import fetch


@dataclass(frozen=True)
class Beginnings:
    """The checkpoints from which one training could go on."""

    store: Store
    key: CacheKey
    course: Course
    among: Collection[str] | None = None
    """The only trainings to look at besides itself, as with `cache=false`."""

    @property
    def family(self) -> str:
        """Equal for trainings that differ only in their length and their later updates."""
        return digest_json(self.key.parts | {"config": self.course.settings})[:32]

    def offer(self) -> None:
        """Let later trainings find this one's checkpoints."""
        name = f"courses/{self.key.digest}-{self.family}.json"
        self.store.volume.write(name, {"changes": self.course.changes})

    def reached(self) -> int:
        """The update that it would go on from."""
        return max([self.course.done, *self._unfinished(self.key.digest), *self._furthest()])

    def adopt(self) -> bool:
        """Link the furthest into its own folder of checkpoints, unless that has come as far.

        Training then goes on as after a kill. The caller holds the key's lease.
        """
        found = self._furthest()
        start = max(found, default=0)
        if start <= max([self.course.done, *self._unfinished(self.key.digest)]):
            return False
        for update in sorted(n for n in found if n == start or self.course.saves(n)):
            target = self.store.checkpoints(self.key.digest) / name_for(update)
            # A training that is under way may have dropped it since. Then an earlier one serves.
            with suppress(Damaged, FileNotFoundError), new_folder(target) as folder:
                _link_all(fetch(found[update]), folder)
                if not self.course.saves(update):
                    (folder / BORROWED).touch()
        return True

    def _furthest(self) -> dict[int, str]:
        """Addresses by update, all of one training, and with no milestone missing among them."""
        furthest: dict[int, str] = {}
        for key, shared in self._relatives():
            held = self._unfinished(key) | self._finished(key)
            last = min([shared, *(n - 1 for n in self.course.milestones if n not in held)])
            usable = {update: address for update, address in held.items() if update <= last}
            if max(usable, default=0) > max(furthest, default=0):
                furthest = usable
        return furthest

    def _relatives(self) -> Iterator[tuple[str, int]]:
        """Each training's key, and the number of updates that it shares with this one."""
        volume, ending = self.store.volume, f"-{self.family}.json"
        for name in volume.names("courses"):
            key = name.removesuffix(ending)
            if key == name or not (self.among is None or key in self.among):
                continue
            with suppress(NewerFormat):
                if fields := volume.read_if_whole(f"courses/{name}"):
                    changes = {int(update): change for update, change in fields["changes"].items()}
                    if (shared := self.course.shared_with(changes)) > self.course.done:
                        self.store.pin(key)
                        yield key, shared

    def _finished(self, key: str) -> dict[int, str]:
        record = self.store.find(key)
        return self._listed(f"artifacts/{record.key}/{KEPT}") if record else {}

    def _unfinished(self, key: str) -> dict[int, str]:
        return self._listed(f"checkpoints/{key}")

    def _listed(self, folder: str) -> dict[int, str]:
        """By their files, since an object store may go on listing a folder that was removed."""
        volume = self.store.volume
        updates = updates_among(name.partition("/")[0] for name in volume.sizes(folder))
        return {update: volume.address(f"{folder}/{name_for(update)}") for update in updates}


def _link_all(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.is_dir():
            _link_all(path, target / path.name)
        elif path.name != BORROWED:
            link_or_copy(path, target / path.name)
