"""When a step is cached: the store has a whole result under its key, and that result still holds.

The key is a digest of everything that can change the step's result, and of nothing else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from plait.backends.selection import traits_of
from plait.errors import located
from plait.ops.fingerprint import fingerprint
from plait.pipelines.artifacts import ArtifactType, digest_json
from plait.pipelines.data.task import all_tasks
from plait.pipelines.planning.code.digest import code_digest
from plait.pipelines.planning.local_files import files_named, step_files
from plait.pipelines.planning.plan import PlannedStep
from plait.pipelines.planning.versions import libraries_of, release_of
from plait.pipelines.step import Step
from plait.pipelines.store import Record, Store
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.formats import Damaged


@dataclass(frozen=True)
class CacheKey:
    """What decides a step's result, by name, so that two keys can tell how they differ."""

    parts: dict[str, Any]

    @cached_property
    def digest(self) -> str:
        return digest_json(self.parts)[:32]

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """How each field differs from an earlier key's parts, in words."""
        changes = list(_differences(earlier, self.parts, ""))
        # Another setting or input is reason enough for another graph.
        return [change for change in changes if change != "graph changed"] or changes

    def changes_from(self, earlier: Mapping[str, Any]) -> str:
        changes = self.differences(earlier)
        more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
        return ", ".join(changes[:3]) + more


def find_cached(step: Step, key: CacheKey, store: Store) -> Record | None:
    record = store.find(key.digest)
    if not (record and record.reusable) or step.lacking(record.facts):
        return None
    if type(step).still_holds is Step.still_holds:  # Spares a download.
        return record
    with suppress(Damaged):
        return record if step.still_holds(store.verified(record)) else None
    return None


def key_of(
    planned: PlannedStep,
    types: Mapping[str, ArtifactType],
    digests: Mapping[str, str],
    gives: ArtifactType,
) -> CacheKey:
    """`types` and `digests` are those of the step's inputs. Of `gives`, only the kind counts."""
    step, backend = planned.step, planned.setting.backend
    versions: dict[str, object] = {"step": getattr(type(step), "version", 1)}
    if step.uses_backend:
        versions["backend"] = traits_of(backend).version
    libraries = [name for each in (*types.values(), gives) for name in each.libraries()]
    versions |= {name: release for name in libraries if (release := release_of(name))}
    with located(planned.place):
        parts: dict[str, Any] = {
            "op": step.op,
            "config": step.identity(types),
            "file": named_files(planned),
            "seed": planned.setting.seed if step.seeded else None,
            "backend": backend.key if step.uses_backend else None,
            "code": planned.code_digest,
            "graph": graph_digest(planned, types, gives),
            "version": versions | {name: release_of(name) for name in libraries_of(planned)},
            "input": dict(digests),
        }
        declared = users_declarations(planned, types)
        # A task reaches a training only through its batches and its graph, so that an edit to how
        # it predicts trains nothing again.
        if not step.resume_field:
            declared += users_tasks([*types.values(), gives])
        if declared:
            parts["declarations"] = [code_digest(cls, planned.code) for cls in declared]
    return CacheKey(parts)


def users_declarations(planned: PlannedStep, types: Mapping[str, ArtifactType]) -> list[type]:
    used = planned.step.declarations(types)
    return [cls for cls in used if not cls.__module__.startswith("plait.")]


def users_tasks(types: Iterable[ArtifactType]) -> list[type]:
    """The classes of those that these data sets and models name."""
    names = [getattr(each, "task", None) for each in types]
    declared = (type(known) for name, known in sorted(all_tasks().items()) if name in names)
    return [cls for cls in declared if not cls.__module__.startswith("plait.")]


def named_files(planned: PlannedStep) -> dict[str, str]:
    """The digest of each file that users' code is given. A built-in step's are in its identity."""
    files = step_files(planned) if planned.code_digest else files_named(planned.step.passed_on())
    return {str(file): known_digest(file) for file in files}


def graph_digest(
    planned: PlannedStep, types: Mapping[str, ArtifactType], gives: ArtifactType
) -> str:
    """Of the graphs that the step is given, runs or builds, as they trace now."""
    step = planned.step
    taken = {name: given.code() for name, given in types.items()}
    run = [fingerprint(graph) for graph in step.graphs_run(planned.setting, types)]
    built = None
    if type(gives).code is not ArtifactType.code and not step.uses_backend:
        # Its description too, since packaged YAML goes into that.
        made = step.check(planned.setting, **types)
        built = [made.code(), made.canonical()]
    return digest_json([taken, run, built])


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            inner = "" if (path, key) == ("", "config") else f"{path}.{key}".lstrip(".")
            yield from _differences(old.get(key), new.get(key), inner)
    elif digest_json(old) != digest_json(new):
        short = len(repr(old)) + len(repr(new)) < 50
        yield f"{path}: {old!r} -> {new!r}" if short else f"{path} changed"
