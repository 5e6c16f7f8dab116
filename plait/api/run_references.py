"""Puts a run's id wherever a manifest names it otherwise, before anything is keyed or logged."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from plait.errors import InputError, located
from plait.pipelines.planning.manifest import written_at
from plait.pipelines.step import all_steps
from plait.pipelines.store.found_runs import Part
from plait.services.runs import RunFinder

_NOT_RUNS = ("", "auto", "never")


class RunReferences:
    """The runs that a launch names. Each is looked up once, so `last` is never its own trial."""

    def __init__(self) -> None:
        self.ids: dict[str, str] = {}
        self._found: set[tuple[str, Part]] = set()
        self._replaced: set[tuple[str, str]] = set()

    def resolve(self, config: DictConfig, overrides: Sequence[str]) -> None:
        typed = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
        for key, part in _keys_for_runs(OmegaConf.to_container(config)):
            reference = OmegaConf.select(config, key, throw_on_resolution_failure=False)
            if isinstance(reference, int | float):  # Hydra reads the prefix 12e4 as a number.
                reference = typed.get(key)
            if not isinstance(reference, str) or reference in _NOT_RUNS:
                continue
            if (reference, part) not in self._found:
                store, uri = (OmegaConf.select(config, at) for at in ("store", "tracking.uri"))
                with located(key):
                    finder = RunFinder(store and str(store), uri and str(uri))
                    self.ids[reference] = finder.model(self.ids.get(reference, reference), part)
                self._found.add((reference, part))
            if self.ids[reference] != reference:
                OmegaConf.update(config, key, self.ids[reference])
                self._replaced.add((key, reference))

    def with_ids(self, overrides: Sequence[str]) -> list[str]:
        """The overrides for a job, on whose cluster a name or `last` could mean another run."""
        rewritten, pending = [], set(self._replaced)
        for override in overrides:
            head, equals, values = override.partition("=")
            words = values.split(",")
            for number, word in enumerate(words):
                if (use := (head.lstrip("+"), word.strip("'\""))) in self._replaced:
                    words[number] = f"'{self.ids[use[1]]}'"
                    pending.discard(use)
            rewritten.append(head + equals + ",".join(words))
        for key, reference in pending:
            hint = f"add {key}={self.ids[reference]}"
            raise InputError(f"{reference} may be another run on the cluster", place=key, hint=hint)
        return rewritten


def _keys_for_runs(manifest: Any) -> Iterator[tuple[str, Part]]:
    """Where the fields are set that its steps declare as `runs`, and what each takes of a run."""
    steps, declared = manifest.get("steps"), all_steps()
    for name, spec in steps.items() if isinstance(steps, dict) else ():
        step = declared.get(str(spec.get("op"))) if isinstance(spec, dict) else None
        for field in step.runs if step else ():
            for part in ("base", "config"):
                key = written_at(manifest, f"steps.{name}.{part}.{field}")
                yield key, "checkpoint" if step and step.op.startswith("train.") else "model"
