"""A sweep's one table, which the terminal, the page and the CSV file all show."""

from __future__ import annotations

import csv
import io
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.credentials import redact, scrub
from plait.pipelines.data.spreadsheets import without_formula
from plait.pipelines.metrics.bootstrap import LEVEL
from plait.pipelines.metrics.evidence import is_bound
from plait.pipelines.metrics.names import declaration
from plait.pipelines.pages import figure
from plait.pipelines.scheduling.comparison import score
from plait.pipelines.scheduling.sweep import Sweep, is_seed
from plait.pipelines.scheduling.trial import Trial

Value = str | float | None
_SHORT_ID = 8


class Cell(NamedTuple):
    """As people read it, and as the CSV file has it: in full, and with a column for each part."""

    text: str
    values: dict[str, Value]


@dataclass(frozen=True)
class Table:
    """A row for each setting, best first. A row maps headings to cells."""

    rows: Sequence[dict[str, Cell]]
    caption: Sequence[str]

    @staticmethod
    def of(sweep: Sweep) -> Table:
        ranked, objective = sweep.ranked(), sweep.metric
        keys = dict.fromkeys(key for trial in sweep.trials for key in _varied(trial))
        metrics = dict.fromkeys([objective, *_scores_reported(sweep.trials)])
        samples = [_values(trials, objective) if s.finished else [] for s, trials in ranked]
        rows = []
        for place, ((standing, trials), gap) in enumerate(zip(ranked, _gaps(samples), strict=True)):
            counted = [] if sweep.refusal else _finished(trials)
            rank = place + 1 if standing.finished else None
            row = {"#": Cell(figure(rank), {"rank": rank})}
            row |= {key: _text(key, _varied(trials[0]).get(key, "")) for key in keys}
            for metric in metrics:
                own = samples[place] if metric == objective else _values(counted, metric)
                row[metric] = _spread(metric, own)
                row |= {"gap to #1": gap} if metric == objective else {}
            rows.append(row | _costs(counted) | _runs(trials))
        return Table(_without_empty_columns(rows, keep=objective), list(_caption(sweep, samples)))

    def texts(self) -> list[list[str]]:
        """The headings, and then each row."""
        return [*map(list, self.rows[:1]), *([c.text for c in row.values()] for row in self.rows)]

    def to_csv(self) -> str:
        """It begins with the mark by which a spreadsheet knows UTF-8."""
        rows = [
            [pair for cell in row.values() for pair in cell.values.items()] for row in self.rows
        ]
        lines: list[list[Value]] = [[name for name, _ in row] for row in rows[:1]]
        lines += [[value for _, value in row] for row in rows]
        safe = ([without_formula(v) if isinstance(v, str) else v for v in line] for line in lines)
        csv.writer(text := io.StringIO()).writerows(safe)
        return f"\ufeff{text.getvalue()}"


class Cost(NamedTuple):
    """Of a trial's training as a whole, whatever part of it was shared or cached."""

    parameters: float | None
    tokens: float | None
    examples: float | None
    flops: float | None
    seconds: float

    @staticmethod
    def of(trial: Trial) -> Cost:
        results = trial.result.metrics
        amounts = {unit: results.get(f"train/{unit}") for unit in ("tokens", "examples")}
        flops, seconds = None, sum(record.seconds for record in trial.records.values())
        for unit, amount in amounts.items():
            if amount and (rate := results.get(f"train/{unit}_per_second")):
                seconds, speed = amount / rate, results.get("train/flops_per_second")
                flops = speed and round(speed * seconds)
        parameters = results.get("model/parameters")
        return Cost(parameters, amounts["tokens"], amounts["examples"], flops, seconds)


def p_values(best: Sequence[float], others: Sequence[Sequence[float]]) -> list[float | None]:
    """Welch's two-sided test of each against the best, with Holm's correction for their number.

    It is None where either has fewer than two seeds.
    """
    tested = {n: _welch(best, own) for n, own in enumerate(others) if min(len(best), len(own)) > 1}
    corrected, floor = {}, 0.0
    for place, number in enumerate(sorted(tested, key=tested.__getitem__)):
        corrected[number] = floor = min(1.0, max(floor, (len(tested) - place) * tested[number]))
    return [corrected.get(number) for number in range(len(others))]


def _welch(one: Sequence[float], other: Sequence[float]) -> float:
    from scipy.stats import ttest_ind_from_stats

    first, second = ((statistics.fmean(x), statistics.stdev(x), len(x)) for x in (one, other))
    if not (first[1] or second[1]):  # The seed has no effect.
        return float(one[0] == other[0])
    return float(ttest_ind_from_stats(*first, *second, equal_var=False).pvalue)


def _gaps(samples: Sequence[Sequence[float]]) -> Iterator[Cell]:
    best = samples[0] if samples else ()
    tests = [None, *p_values(best, samples[1:])]
    for place, (own, p) in enumerate(zip(samples, tests, strict=False)):
        gap = statistics.fmean(own) - statistics.fmean(best) if place and own else None
        verdict = None if p is None else "exceeds noise" if p < 1 - LEVEL else "within noise"
        text = "-" if gap is None else f"{gap:+.3g}, {verdict}" if verdict else f"{gap:+.3g}"
        yield Cell(text, {"gap": gap, "gap_p": p, "gap_verdict": verdict})


def _varied(trial: Trial) -> dict[str, str]:
    """Its values by key, without credentials."""
    settings = (redact(o).lstrip("+").partition("=") for o in trial.varied if not is_seed(o))
    return {key: scrub(value, key.rpartition(".")[2]) for key, _, value in settings}


def _scores_reported(trials: Sequence[Trial]) -> Iterator[str]:
    """Not sizes, speeds or the bounds of an interval, nor details such as each class's score."""
    for name in dict.fromkeys(name for trial in trials for name in trial.result.metrics):
        declared, parts = declaration(name), name.split("/")
        is_detail = any(part in getattr(declared, "detail_names", ()) for part in parts)
        is_amount = parts[-1] in ("count", "parameters") or "data" in parts[:-1]
        of_training = "train" in parts[:-1] and not declared.goal
        if declared.scores_data and not (is_detail or is_amount or of_training or is_bound(name)):
            yield name


def _finished(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.result.status == "finished"]


def _values(trials: Sequence[Trial], metric: str) -> list[float]:
    scores = (score(trial, metric) for trial in _finished(trials))
    return [value for value in scores if value is not None and math.isfinite(value)]


def _text(heading: str, text: str) -> Cell:
    return Cell(text, {heading: text})


def _spread(metric: str, values: Sequence[float]) -> Cell:
    mean = statistics.fmean(values) if values else None
    deviation = statistics.stdev(values) if len(values) > 1 else None
    text = figure(mean) + ("" if deviation is None else f" +/- {deviation:.2g}")
    return Cell(text, {metric: mean, f"{metric}_std": deviation})


def _costs(trials: Sequence[Trial]) -> dict[str, Cell]:
    cells, costs = {}, [Cost.of(trial) for trial in trials]
    for name in Cost._fields:
        known = [amount for cost in costs if (amount := getattr(cost, name)) is not None]
        mean = statistics.fmean(known) if known else None
        mean = mean if mean is None or name == "seconds" else round(mean)
        text = f"{mean:.2e}" if mean and name == "flops" else figure(mean)
        cells["FLOPs" if name == "flops" else name] = Cell(text, {name: mean})
    return cells


def _runs(trials: Sequence[Trial]) -> dict[str, Cell]:
    statuses = Counter(trial.result.status for trial in trials)
    ids = [run_id for trial in trials if (run_id := trial.result.run_id)]
    return {
        "trials": _text("trials", ", ".join(f"{n} {status}" for status, n in statuses.items())),
        "run ids": Cell(" ".join(id[:_SHORT_ID] for id in ids), {"run_ids": " ".join(ids)}),
    }


def _without_empty_columns(rows: Sequence[dict[str, Cell]], keep: str) -> list[dict[str, Cell]]:
    filled = {"#", keep} | {
        heading
        for row in rows
        for heading, cell in row.items()
        if any(value is not None for value in cell.values.values())
    }
    return [{heading: cell for heading, cell in row.items() if heading in filled} for row in rows]


def _caption(sweep: Sweep, samples: Sequence[Sequence[float]]) -> Iterator[str]:
    metric, asked = sweep.metric, sweep.objective.metric
    reported = {name for trial in sweep.trials for name in trial.result.metrics}
    if sweep.refusal:
        yield f"Refused: {sweep.refusal.message}."
    elif reported and metric == asked and metric not in reported:
        yield f"To rank them, set objective.metric to one of: {', '.join(sorted(reported))}"
    else:
        yield f"Ranked by {metric}; {'lower' if sweep.minimised else 'higher'} is better."
    if metric != asked:
        yield f"Their tokenizers differ, so {asked} does not compare."
    if any(len(own) > 1 for own in samples):
        yield "Each figure is the mean over seeds, +/- their standard deviation."
    if tests := p_values(samples[0], samples[1:]) if samples else []:
        if any(p is not None for p in tests):
            yield "A gap exceeds noise if p < 0.05 in Welch's test, with Holm's correction."
        elif samples[1]:
            yield "To tell the gaps from noise, give each setting several seeds: seed=1,2,3"
