"""A sweep's curves, as SVG: a line for each setting, with a band over its seeds."""

from __future__ import annotations

import io
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from plait.pipelines.metrics.names import BITS_PER_BYTE, sampled, sibling
from plait.pipelines.reports.table import Cost
from plait.pipelines.scheduling.comparison import bits_per_loss
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial

# Okabe and Ito's, which readers who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLES = tuple(product(("solid", "dashed", "dotted"), _COLOURS))
MOST_CURVES, _MOST_POINTS, _LONGEST_LABEL = len(_STYLES), 500, 70
_UPDATES, _FLOPS = "update", "FLOPs"


class Point(NamedTuple):
    """The seeds' values at one update, or after as many FLOPs."""

    x: float
    low: float
    mean: float
    high: float


class Chart(NamedTuple):
    """One metric's curves."""

    metric: str
    against: str
    svg: str


def charts(sweep: Sweep) -> Iterator[Chart]:
    """Of the objective and the training loss, and against FLOPs too if updates differ in work."""
    ranked = [pair for pair in sweep.ranked() if pair[0].finished][:MOST_CURVES]
    groups = {
        f"#{place} {standing.settings}": [t for t in trials if t.result.status == "finished"]
        for place, (standing, trials) in enumerate(ranked, 1)
    }
    work = {label: _flops_an_update(trials[0]) for label, trials in groups.items()}
    sizes = {Cost.of(trials[0]).parameters for trials in groups.values()}
    known = [flops for flops in work.values() if flops]
    differ = known and (len(sizes) > 1 or max(known) > 1.01 * min(known))
    training = f"train/{BITS_PER_BYTE}" if _is_bits_per_byte(sweep.metric) else "train/loss"
    for metric in dict.fromkeys((sweep.metric, sampled(sweep.metric), training)):
        curves = {label: curve(trials, metric) for label, trials in groups.items()}
        if any(curves.values()):
            yield Chart(metric, _UPDATES, _drawn(curves, _UPDATES, metric))
        if any(curves.values()) and differ:
            by_work = {
                label: [point._replace(x=point.x * work[label]) for point in points if work[label]]
                for label, points in curves.items()
            }
            yield Chart(metric, _FLOPS, _drawn(by_work, _FLOPS, metric))


def curve(trials: Sequence[Trial], metric: str) -> list[Point]:
    """At the updates for which all of them have a value."""
    values: defaultdict[int, list[float]] = defaultdict(list)
    for trial in trials:
        for update, value in _series(trial, metric).items():
            values[update].append(value)
    points = [
        Point(update, min(found), statistics.fmean(found), max(found))
        for update, found in sorted(values.items())
        if len(found) == len(trials)
    ]
    stride = len(points) // _MOST_POINTS + 1
    return points[(len(points) - 1) % stride :: stride]  # The last one stays.


def _drawn(curves: Mapping[str, Sequence[Point]], against: str, metric: str) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3.2))
    axes = figure.add_subplot(xlabel=against, xscale="log" if against == _FLOPS else "linear")
    for number, (label, points) in enumerate(curves.items()):
        if points:
            (dashes, colour), (x, low, mean, high) = _STYLES[number], zip(*points, strict=True)
            axes.fill_between(x, low, high, color=colour, alpha=0.18, lw=0, gid=f"band-{number}")
            (line,) = axes.plot(x, mean, color=colour, linestyle=dashes, gid=f"curve-{number}")
            line.set(label=_legible(label), marker="o", markersize=3, markevery=[-1])
    if against == _FLOPS:  # Whole powers of ten, since the labels between them would overlap.
        least, most = map(math.log10, axes.get_xlim())
        axes.set_xlim(10.0 ** math.floor(least), 10.0 ** math.ceil(most))
        axes.tick_params("x", which="minor", labelbottom=False)
    axes.grid(color="#e8ebef")
    axes.spines[["top", "right"]].set_visible(False)
    legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    for text in (axes.set_ylabel(_legible(metric)), *legend.get_texts()):
        text.set(parse_math=False, usetex=False)  # A user's dollar sign begins no formula.
    # Text stays text, which the reader's fonts draw, so a glyph that is missing here is no fault.
    as_text = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plait"})
    with as_text, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        undated = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(file := io.StringIO(), format="svg", bbox_inches="tight", metadata=undated)
    return file.getvalue()[file.getvalue().index("<svg") :]


def _legible(text: str) -> str:
    """XML has no way to write a control character."""
    shown = "".join(c if c.isprintable() else " " for c in text).strip()
    return shown if len(shown) <= _LONGEST_LABEL else f"{shown[: _LONGEST_LABEL - 1]}…"


def _flops_an_update(trial: Trial) -> float:
    """0 if it is not known."""
    flops, last = Cost.of(trial).flops, max(_series(trial, "train/lr"), default=0)
    return flops / last if flops and last else 0


def _is_bits_per_byte(metric: str) -> bool:
    return metric == sibling(metric, BITS_PER_BYTE)


def _series(trial: Trial, metric: str) -> dict[int, float]:
    whole_split = metric.replace("_sample/", "/")
    if _is_bits_per_byte(metric) and (factor := bits_per_loss(trial, whole_split)):
        losses = _series(trial, sibling(metric, "loss"))
        return {update: loss * factor for update, loss in losses.items()}
    return {
        update: value
        for name, record in trial.records.items()
        for update, values in record.series
        for key, value in values.items()
        if key.rpartition("/")[2] == metric.rpartition("/")[2]  # Naming each would take long.
        and trial.metric_names.of(name, key) == metric
        and math.isfinite(value)
    }
