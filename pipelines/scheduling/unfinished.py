"""Finds the unfinished training that a launch would have gone on from, but for an upgrade.

A new version of Plait or of a library can give the same command another key, and so another folder
of checkpoints. Each such folder therefore has a `TrainingOrigin`, which tells what was trained.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from plait.credentials import scrub
from plait.errors import InputError
from plait.ops.schema import Config
from plait.pipelines.planning.cache import CacheKey
from plait.pipelines.planning.plan import Plan
from plait.pipelines.planning.versions import conf_digest, plait_digest
from plait.pipelines.step import Step
from plait.pipelines.store import Record, Store
from plait.pipelines.store.checkpoint_names import name_for, updates_among
from plait.pipelines.store.formats import Damaged, NewerFormat
from plait.pipelines.store.killed_runs import origin_from_1
from plait.pipelines.store.record import contents

# The parts of a key that the user decides.
_ASKED = ("op", "config", "file", "seed", "backend", "code")
_UNSET: tuple[object, ...] = (None, False, [], {})


class TrainingOrigin(Config):
    """What a folder of checkpoints is the training of. None is what an old release did not say."""

    run_id: str | None
    step: str
    keys: dict[str, dict[str, Any]]
    """The parts of the key of this step, and of each that leads to it."""
    inputs: dict[str, dict[str, Any]] | None
    """The type of each of its inputs, and the digests of their files."""
    overrides: tuple[str, ...] | None = None
    plait: str | None = None
    conf: str | None = None

    @staticmethod
    def of(plan: Plan, step: str, key: CacheKey, records: Mapping[str, Record]) -> TrainingOrigin:
        keys = {
            name: _without_packaged_data(plan.steps[name].step, records[name].parts)
            for name in plan.ancestors(step)
        }
        inputs = {name: records[source] for name, source in plan.steps[step].inputs.items()}
        return TrainingOrigin(
            run_id=None,
            step=step,
            keys={**keys, step: scrub(key.parts)},
            inputs={name: contents(r.type.to_json(), r.files) for name, r in inputs.items()},
            overrides=scrub(plan.source.overrides),
            plait=plait_digest(),
            conf=conf_digest(),
        )

    def save(self, store: Store, key: CacheKey, run_id: str | None) -> None:
        store.volume.write(f"origins/{key.digest}.json", self.model_dump() | {"run_id": run_id})

    @property
    def parts(self) -> dict[str, Any]:
        return self.keys[self.step]

    @property
    def input_types(self) -> dict[str, Any]:
        return {name: given["type"] for name, given in (self.inputs or {}).items()}

    def has_versions_of(self, other: TrainingOrigin) -> bool:
        shared = self.keys.keys() & other.keys.keys()
        libraries = all(self.keys[n]["version"] == other.keys[n]["version"] for n in shared)
        return libraries and (self.plait, self.conf) == (other.plait, other.conf)

    def asks_the_same(self, earlier: TrainingOrigin) -> bool:
        """Whether the user has changed nothing. A setting that only one has is an upgrade's."""
        if self.step != earlier.step:
            return False
        if self.conf != earlier.conf and self.overrides == earlier.overrides:
            return True  # Packaged YAML is in the config too, where it looks like the user's.
        return all(
            _agree(parts[name], self.keys[step][name])
            for step, parts in earlier.keys.items()
            for name in _ASKED
            if step in self.keys and name in parts
        )

    def difference(self, earlier: TrainingOrigin) -> str | None:
        """None if it is the same training: of one graph, from the same weights and batches."""
        old, new = earlier.parts, self.parts
        if not all(_agree(old.get(name), new[name], strictly=True) for name in _ASKED):
            if _agree(old["config"], new["config"]):
                return "the upgrade has changed its settings"
            changes = CacheKey({"config": new["config"]}).changes_from({"config": old["config"]})
            return f"its settings now differ ({changes})"
        if any(
            old["version"].get(name) != new["version"].get(name) for name in ("step", "backend")
        ):
            return f"{new['op']} now computes otherwise"
        if old.get("graph", new["graph"]) != new["graph"]:
            return "the graph of its model or optimizer may have changed"
        if earlier.inputs is None:
            return "its inputs are no longer in the store, and so cannot be compared"
        for name, now in (self.inputs or {}).items():
            then = earlier.inputs[name]
            if not (
                _agree(then["type"], now["type"]) and then["files"].items() <= now["files"].items()
            ):
                return f"its input `{name}` now comes out otherwise"
        return None


@dataclass(frozen=True)
class _Unfinished:
    """A folder of checkpoints, and the last update in it."""

    key: str
    update: int
    origin: TrainingOrigin


def begun_by(store: Store, key: str) -> str | None:
    """The run that last worked on an unfinished training, if that has a checkpoint."""
    run_id = store.volume.read_if_whole(f"origins/{key}.json").get("run_id")
    return run_id if run_id and updates_among(store.volume.names(f"checkpoints/{key}")) else None


def predecessor(store: Store, plan: Plan, key: CacheKey, now: TrainingOrigin) -> str | None:
    """The key under which other versions left this very training unfinished.

    If they left one that the same manifest gave, but that is not the same, the user must choose.
    """
    found = sorted(_under_other_versions(store, key, now), key=lambda each: -each.update)
    for each in found:
        if not now.difference(each.origin):
            return each.key
    for each in found:
        if now.asks_the_same(each.origin) and not _furthest(store, key.digest):
            raise _choice(store, plan, now, each)
    return None


def _under_other_versions(
    store: Store, key: CacheKey, now: TrainingOrigin
) -> Iterator[_Unfinished]:
    for other in store.volume.names("checkpoints"):
        with suppress(Damaged, NewerFormat):
            if other == key.digest or not (update := _furthest(store, other)):
                continue
            fields = store.volume.read(f"origins/{other}.json")
            fields = fields or origin_from_1(store, other, now.parts)
            if fields and not now.has_versions_of(origin := TrainingOrigin.model_validate(fields)):
                yield _Unfinished(other, update, origin)


def _furthest(store: Store, key: str) -> int:
    return max(updates_among(store.volume.names(f"checkpoints/{key}")), default=0)


def _choice(store: Store, plan: Plan, now: TrainingOrigin, earlier: _Unfinished) -> InputError:
    folder, run_id = store.address(earlier.key, "checkpoints"), earlier.origin.run_id
    step = plan.steps[now.step].step
    trainings = [name for name, planned in plan.steps.items() if planned.step.resume_field]
    if trainings == [now.step] and now.step in plan.source.bases:
        setting, source = step.resume_field, run_id or _quoted(folder)
    else:
        setting, source = f"++steps.{now.step}.config.{step.resume_field}", _quoted(folder)
    checkpoint = f"{folder}/{name_for(earlier.update)}"
    besides = step.overrides_to_resume(checkpoint, earlier.origin.input_types, now.input_types)
    source += "".join(f" {key}={_quoted(value)}" for key, value in besides.items())
    return InputError(
        f"{f'run {run_id}' if run_id else folder} stopped after update {earlier.update:,} under "
        f"another version of Plait or a library, and {now.difference(earlier.origin)}",
        place=plan.steps[now.step].place,
        hint=f"to go on from it all the same, add {setting}={source}\n"
        f"  to start again from update 1, add {setting}=never",
    )


def _without_packaged_data(step: Step, parts: dict[str, Any]) -> dict[str, Any]:
    """The digest of Plait's own data changes with Plait, and not with what the user asks for."""
    own = step.packaged_fields()
    return parts | {"config": {k: v for k, v in parts["config"].items() if k not in own}}


def _quoted(path: str) -> str:
    """For Hydra, inside a shell."""
    return (
        path
        if re.fullmatch(r"[\w/:.-]+", path, re.ASCII)
        else f"'{json.dumps(path, ensure_ascii=False)}'"
    )


def _agree(old: Any, new: Any, *, strictly: bool = False) -> bool:
    """Whether the fields that both have are equal. `strictly`, any other must be unset."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return old == new or (old in _UNSET and new in _UNSET and None in (old, new))
    names = old.keys() | new.keys() if strictly else old.keys() & new.keys()
    return all(_agree(old.get(name), new.get(name), strictly=strictly) for name in names)
