"""What a name in a run's results stands for: which way is better, and what its value depends on."""

from __future__ import annotations

import re
from dataclasses import dataclass

from plait.pipelines.metrics.catalogue import BitsPerByte
from plait.pipelines.metrics.metric import Goal, Metric, all_metrics

BITS_PER_BYTE = BitsPerByte.name


@dataclass(frozen=True)
class Reading:
    """A result that is no `Metric` of a split, such as a speed or a size. Its fields are alike."""

    goal: Goal | None
    scores_data: bool = False
    per_token: bool = False
    has_bits_per_byte: bool = False


_UNDECLARED = Reading(None, scores_data=True, per_token=True)
_READINGS = {
    "train/loss": Reading("min", scores_data=True, per_token=True),
    "train/tokens_per_second": Reading("max", per_token=True),
    "train/examples_per_second": Reading("max"),
    "train/flops_per_second": Reading("max"),
    "train/mfu": Reading("max"),
    "train/padding": Reading("min"),
    "train/peak_memory_gb": Reading("min"),
    "train/predicted_peak_memory_gb": Reading("min"),
    "model/parameters": Reading(None),
    "trainable/parameters": Reading(None),
}


def declaration(name: str) -> type[Metric] | Reading:
    """`name` is as in a run's results: `SPLIT/NAME`, perhaps with a step's name before it."""
    *before, last = name.split("/")
    if not before:
        return _UNDECLARED
    metrics = reversed(all_metrics().values())  # Of two with one name, the first one counts.
    known = {each: cls for cls in metrics for each in (cls.name, *cls.detail_names)}
    for part in before[1:]:  # As in `f1_class/LABEL`, where the label may be any text.
        if part in known and part in known[part].detail_names:
            return known[part]
    return _READINGS.get(f"{before[-1]}/{last}") or known.get(last, _UNDECLARED)


def declared_names(split: str) -> list[str]:
    return [*(f"{split}/{cls.name}" for cls in all_metrics().values()), *_READINGS]


def sibling(name: str, other: str) -> str:
    """The metric `other` of the same step and split."""
    return f"{name.rpartition('/')[0]}/{other}"


def sampled(name: str) -> str:
    """What the series is called when `train.eval_examples` scores only a part of the split."""
    return re.sub(r"\b(validation|trained_on)/", r"\1_sample/", name, count=1)
