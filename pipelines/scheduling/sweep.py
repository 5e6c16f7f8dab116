"""Several trials of one manifest, and their ranking."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from plait.credentials import redact, scrub
from plait.errors import InputError
from plait.pipelines.files import write_text
from plait.pipelines.metrics.names import BITS_PER_BYTE, declaration
from plait.pipelines.planning.manifest import Objective
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.comparison import Scored, across_tokenizers, score
from plait.pipelines.scheduling.trial import Observer, Trial
from plait.pipelines.store.runs import Status

_ANYWAY = "or set objective.check_data=false to run and rank them all the same"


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
    """The trials of a grid or a search."""

    plan: Plan
    """Any of its plans. They agree on the cluster, the store and tracking."""
    output: Path
    overrides: tuple[str, ...]
    """As they were typed, with their commas."""
    trials: list[Trial] = field(default_factory=list)
    extremes: Sequence[Plan] = ()
    """For a search, plans that between them try each choice and each end of each range."""
    status: Status = "running"
    run_id: str | None = None
    url: str | None = None
    refusal: InputError | None = None
    """Why its scores do not compare, once a `Referee` has found that they do not."""
    computed: int = 0
    """The updates that its launch has made."""
    files: list[Path] = field(default_factory=list)
    """Its table, page and curves, once they are in `output`."""

    def __post_init__(self) -> None:
        self.objective.direction()  # Refuses an objective that has none, before anything runs.

    @property
    def plans(self) -> list[Plan]:
        return [trial.plan for trial in self.trials] or [self.plan]

    @property
    def objective(self) -> Objective:
        return self.plan.manifest.objective

    @property
    def minimised(self) -> bool:
        return self.objective.direction() == "min"

    @property
    def metric(self) -> str:
        """What ranks it: the objective, or its bits per byte if the trials' tokenizers differ."""
        asked = self.objective.metric
        scored = [found for trial in self.trials if (found := Scored.of(trial, asked))]
        tokenizers = {found.tokenizer: found.trial for found in scored if found.tokenizer}
        if len(tokenizers) < 2:
            return asked
        return across_tokenizers(next(iter(tokenizers.values())), asked)

    @property
    def asked(self) -> int:
        """The updates of all its trainings. One in epochs or tokens counts once it has finished."""
        total = 0
        for trial in self.trials:
            for name in (name for name, each in trial.plan.steps.items() if each.step.trains):
                made = trial.records[name].type if name in trial.records else None
                stated = getattr(trial.plan.steps[name].step, "steps", None)
                total += stated or getattr(made, "updates", 0)
        return total

    def groups(self) -> dict[str, list[Trial]]:
        found: dict[str, list[Trial]] = {}
        for trial in self.trials:
            settings = [override for override in trial.varied if not is_seed(override)]
            found.setdefault(" ".join(settings), []).append(trial)
        return found

    def ranked(self) -> list[tuple[Standing, list[Trial]]]:
        """Best first. Settings with no result come last, and after a refusal none has one."""
        sign, metric = 1 if self.minimised else -1, self.metric
        found = [
            (self._standing(redact(settings), trials, metric), trials)
            for settings, trials in self.groups().items()
        ]
        return sorted(found, key=lambda s: math.inf if s[0].mean is None else sign * s[0].mean)

    def ranking(self) -> list[Standing]:
        return [standing for standing, _ in self.ranked()]

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "run_id": self.run_id,
            "objective": self.metric,
            "goal": self.objective.direction(),
            "refusal": str(self.refusal) if self.refusal else None,
            "updates": {"asked": self.asked, "computed": self.computed},
            "ranking": [asdict(standing) for standing in self.ranking()],
            "trials": [{"overrides": scrub(t.varied), **t.result.to_json()} for t in self.trials],
        }

    def save(self) -> None:
        write_text(self.output / "result.json", json.dumps(self.to_json(), indent=2) + "\n")

    def _standing(self, settings: str, trials: Sequence[Trial], metric: str) -> Standing:
        results = [t.result for t in trials]
        scores = [score(trial, metric) for trial in trials if trial.result.status == "finished"]
        values = [value for value in scores if value is not None and math.isfinite(value)]
        if self.refusal or (len(values) < len(trials) and self._seeds_have_own_data(trials)):
            values = []
        return Standing(
            settings,
            statistics.fmean(values) if values else None,
            statistics.stdev(values) if len(values) > 1 else None,
            len(values),
            tuple(r.status for r in results),
            tuple(r.run_id for r in results),
        )

    def _seeds_have_own_data(self, trials: Sequence[Trial]) -> bool:
        """If so, a mean over some of the seeds is of other data than a mean over all."""
        if not _compares_data(self.objective):
            return False
        scored = filter(None, (Scored.of(trial, self.objective.metric) for trial in trials))
        return len({found.examples for found in scored} - {None}) > 1


class Referee(Observer):
    """Stops a whole sweep as soon as two trials are known to give scores that do not compare.

    That is usually when their data has been read. In a grid, where every setting meets every seed,
    each seed may have data of its own.
    """

    def __init__(self, sweep: Sweep, stop: Callable[[Trial], None]) -> None:
        self._sweep, self._stop = sweep, stop
        self._first: dict[tuple[str, ...], tuple[Trial, Any]] = {}

    def on_state(self, trial: Trial, name: str) -> None:
        sweep = self._sweep
        if name in trial.records and not sweep.refusal:
            scored = Scored.of(trial, sweep.objective.metric)
            sweep.refusal = self._objection(scored) if scored else None
            if sweep.refusal:
                for each in sweep.trials:
                    self._stop(each)

    def _objection(self, scored: Scored) -> InputError | None:
        objective, trial = self._sweep.objective, scored.trial
        declared = declaration(objective.metric)
        if _compares_data(objective):
            if other := self._differing(trial, "examples", scored.examples):
                cause = f"have different {scored.split} data"
                remedy = "give all trials one data.validation"
                return _refusal(other, trial, cause, f"{remedy}, {_ANYWAY}")
            if other := self._differing(trial, "targets", scored.targets):
                cause = f"have different targets left in their truncated {scored.split} rows"
                return _refusal(
                    other, trial, cause, f"raise max_length until none is cut, {_ANYWAY}"
                )
            if other := self._differing(trial, "rows", scored.rows):
                cause = f"left out different {scored.split} rows, as their notes say"
                remedy = "score data that none of the models was trained on"
                return _refusal(other, trial, cause, f"{remedy}, {_ANYWAY}")
        only_in_tokens = declared.per_token and not declared.has_bits_per_byte
        if only_in_tokens and (other := self._differing(trial, "tokenizer", scored.tokenizer)):
            cause = f"count {objective.metric} in the tokens of different tokenizers"
            return _refusal(other, trial, cause, f"set it to validation/{BITS_PER_BYTE}")
        return None

    def _differing(
        self, trial: Trial, what: str, value: frozenset[str] | str | None
    ) -> Trial | None:
        """The first trial that was seen to have a value for `what`, if that is another value."""
        if value is None:
            return None
        seeds = () if self._sweep.plan.manifest.search else filter(is_seed, trial.varied)
        first, known = self._first.setdefault((what, *seeds), (trial, value))
        same = value & known if isinstance(value, frozenset) else value == known
        return None if same or first is trial else first


def _refusal(first: Trial, second: Trial, cause: str, hint: str) -> InputError:
    one, other = (" ".join(trial.varied) for trial in (first, second))
    message = f"cannot rank the trials, since [{one}] and [{other}] {cause}"
    return InputError(message, place="objective.metric", hint=hint)


def _compares_data(objective: Objective) -> bool:
    return objective.check_data and declaration(objective.metric).scores_data


def is_seed(override: str) -> bool:
    return override.lstrip("+").partition("=")[0] == "seed"


def varied(overrides: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """For each trial, the overrides that not all trials have."""
    shared = set.intersection(*map(set, overrides))
    return [tuple(o for o in own if o not in shared) for own in overrides]
