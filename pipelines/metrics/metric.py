"""How a metric is declared: its values for each example, a statistic, and which way is better."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from plait.errors import InputError, suggest
from plait.ops.registry import is_scoped

Goal = Literal["min", "max"]
_METRICS: dict[str, type[Metric]] = {}


class Metric:
    """A score of a split. Intervals and paired tests resample the rows that `values` gives."""

    id: ClassVar[str] = ""
    name: str = ""
    """What it is reported as, after the split. By default its id."""
    goal: Goal | None = None
    reads: tuple[str, ...] = ("targets", "predictions")
    """The arguments of `values`: model outputs, data columns, `bytes` or `class_names`."""
    presumes: tuple[str, ...] = ()
    """Further outputs, without which it is reported only if it is asked for."""
    padding: float | None = None
    """What lengthens the values' second axis, if batches differ in it."""
    brings: tuple[str, ...] = ()
    """The metrics that are reported with it, where they apply."""
    detail_names: tuple[str, ...] = ()
    """The names that `details` gives, up to the first slash."""
    has_interval = True
    is_share = False
    """Whether it is the share of targets that are right."""
    per_token = True
    """Whether a language model's value is counted in the tokens of its own tokenizer."""
    has_bits_per_byte = False
    """Whether bits per byte puts the models of one tokenizer in the same order."""
    scores_data = True

    def values(self, *read: Any) -> np.ndarray:
        """[examples, ...] for one batch. By default what it reads, side by side in a last axis."""
        return np.stack(read, -1)

    def statistic(self, values: np.ndarray) -> float:
        """Of the values of any examples, which may repeat. NaN where it is not defined."""
        raise NotImplementedError

    def details(self, values: np.ndarray, class_names: Sequence[str]) -> dict[str, float]:
        """Further results with the same goal, such as each class's. They get no interval."""
        return {}

    def describe(
        self, values: np.ndarray, row: Mapping[str, Any], class_names: Sequence[str]
    ) -> dict[str, Any]:
        """Cells to show among the worst examples, from one example's values. None hides one."""
        return {}

    @classmethod
    def register(cls) -> None:
        other = all_metrics().get(cls.id, cls)
        if other.__module__ != cls.__module__:
            raise InputError(f"metric {cls.id!r} is already declared in {other.__module__}")
        _METRICS[cls.id] = cls


class Mean(Metric):
    """A sum over a count. It reads those two for each example."""

    def values(self, *read: Any) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*read), -1).reshape(-1, 2).astype(np.float64)

    def statistic(self, values: np.ndarray) -> float:
        count = values[:, 1].sum()
        return float(values[:, 0].sum() / count) if count else math.nan


class OutputMean(Mean):
    """A model's output that has a `sum` and a `count`, and no declaration."""

    has_interval = False

    def __init__(self, name: str) -> None:
        self.name, self.reads = name, (f"{name}.sum", f"{name}.count")


M = TypeVar("M", bound=type[Metric])


def metric(id: str) -> Callable[[M], M]:
    """Register a `Metric` subclass under the id that manifests and tasks use."""

    def declare(cls: M) -> M:
        if not id.isidentifier() or id in ("count", "interval"):
            raise InputError(f"a metric cannot be called {id!r}", hint="try one like top_5")
        if cls.goal not in ("min", "max") or cls.statistic is Metric.statistic:
            raise InputError(f"metric {id!r} needs a `goal` of 'min' or 'max', and a `statistic`")
        cls.id, cls.name = id, vars(cls).get("name") or id
        if not is_scoped(cls.__module__):  # One that came with a model is of no use to it.
            cls.register()
        return cls

    return declare


def all_metrics() -> dict[str, type[Metric]]:
    for module in ("answers", "catalogue", "matching", "regression"):
        importlib.import_module(f"plait.pipelines.metrics.{module}")
    return dict(_METRICS)


def find_metric(id: str) -> Metric:
    metrics = all_metrics()
    if id not in metrics:
        raise InputError(f"unknown metric {id!r}", hint=suggest(id, metrics))
    return metrics[id]()


def stacked(parts: Sequence[np.ndarray], padding: float | None) -> np.ndarray:
    """The values of several batches as one array."""
    if padding is None or parts[0].ndim < 2:
        return np.concatenate(parts)
    width = max(part.shape[1] for part in parts)
    return np.concatenate(
        [np.pad(part, {1: (0, width - part.shape[1])}, constant_values=padding) for part in parts]
    )
