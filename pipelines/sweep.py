"""Several trials of one manifest, and their ranking."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from plait.pipelines.files import write_text
from plait.pipelines.manifest import Objective
from plait.pipelines.plan import Plan
from plait.pipelines.runs import Status
from plait.pipelines.trial import Trial


@dataclass(frozen=True)
class Standing:
    """The trials that differ in nothing but `seed`."""

    settings: str
    mean: float | None
    """Of the objective, over those that finished."""
    deviation: float | None
    """The sample standard deviation, if two or more finished."""
    finished: int
    statuses: tuple[Status, ...]
    run_ids: tuple[str | None, ...]


@dataclass
class Sweep:
    plan: Plan
    """Any of its plans. They agree on the cluster, the store and tracking."""
    output: Path
    overrides: tuple[str, ...]
    """As they were typed, with their commas."""
    trials: list[Trial] = field(default_factory=list)
    status: Status = "running"
    run_id: str | None = None

    @property
    def objective(self) -> Objective:
        return self.plan.manifest.objective

    def groups(self) -> dict[str, list[Trial]]:
        found: dict[str, list[Trial]] = {}
        for trial in self.trials:
            settings = [o for o in trial.varied if o.lstrip("+").partition("=")[0] != "seed"]
            found.setdefault(" ".join(settings), []).append(trial)
        return found

    def ranking(self) -> list[Standing]:
        """Best first. Settings with no result come last."""
        sign = 1 if self.objective.minimised else -1
        standings = [self._standing(*group) for group in self.groups().items()]
        return sorted(standings, key=lambda s: math.inf if s.mean is None else sign * s.mean)

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "run_id": self.run_id,
            "objective": self.objective.metric,
            "ranking": [asdict(standing) for standing in self.ranking()],
            "trials": [{"overrides": list(t.varied), **t.result.to_json()} for t in self.trials],
        }

    def save(self) -> None:
        write_text(self.output / "result.json", json.dumps(self.to_json(), indent=2) + "\n")

    def _standing(self, settings: str, trials: Sequence[Trial]) -> Standing:
        results = [t.result for t in trials]
        scores = [r.metrics.get(self.objective.metric) for r in results if r.status == "finished"]
        values = [score for score in scores if score is not None and math.isfinite(score)]
        return Standing(
            settings,
            statistics.fmean(values) if values else None,
            statistics.stdev(values) if len(values) > 1 else None,
            len(values),
            tuple(r.status for r in results),
            tuple(r.run_id for r in results),
        )


def varied(overrides: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """For each trial, the overrides that not all trials have."""
    shared = set.intersection(*map(set, overrides))
    return [tuple(o for o in own if o not in shared) for own in overrides]
