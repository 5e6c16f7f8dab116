"""What `plait.run` gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.errors import InputError, suggest
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial

Series = dict[str, dict[int, float]]


class Result(dict[str, Any]):
    """What `result.json` holds. A sweep's has one of these for each of its `trials`."""

    def __init__(self, fields: Mapping[str, Any], series: Series | None = None) -> None:
        super().__init__(fields)
        self._series = series or {}

    @staticmethod
    def of(work: Trial | Sweep) -> Result:
        if isinstance(work, Trial):
            return Result(work.result.to_json(), _series_of(work))
        fields = work.to_json()
        trials = zip(fields["trials"], work.trials, strict=True)
        return Result(
            fields | {"trials": [Result(listed, _series_of(trial)) for listed, trial in trials]}
        )

    def series(self, metric: str) -> dict[int, float]:
        """A curve, such as `train/loss`, by update."""
        if "trials" in self:
            raise InputError("a sweep has no series", hint="each of result['trials'] has its own")
        if metric not in self._series:
            raise InputError(f"the run has no series {metric}", hint=suggest(metric, self._series))
        return dict(self._series[metric])


def _series_of(trial: Trial) -> Series:
    series: Series = {}
    for step, record in trial.records.items():
        for update, values in record.series:
            for name, value in values.items():
                series.setdefault(trial.metric_names.of(step, name), {})[update] = value
    return series
