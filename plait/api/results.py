"""What `plait.run` gives."""

from __future__ import annotations

from typing import Any

from plait.errors import InputError, suggest
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial


class Result(dict[str, Any]):
    """What `result.json` holds. A sweep's has one of these for each of its `trials`."""

    _series: dict[str, dict[int, float]]

    @staticmethod
    def of(work: Trial | Sweep) -> Result:
        if isinstance(work, Sweep):
            result = Result(work.to_json())
            pairs = zip(result["trials"], map(Result.of, work.trials), strict=True)
            result["trials"] = [own._with(listed) for listed, own in pairs]
            result._series = {}
            return result
        result = Result(work.result.to_json())
        result._series = {}
        for step, record in work.records.items():
            for update, values in record.series:
                for name, value in values.items():
                    result._series.setdefault(work.metric_names.of(step, name), {})[update] = value
        return result

    def series(self, metric: str) -> dict[int, float]:
        """A curve, such as `train/loss`, by update."""
        if "trials" in self:
            raise InputError("a sweep has no series", hint="each of result['trials'] has its own")
        if metric not in self._series:
            raise InputError(f"the run has no series {metric}", hint=suggest(metric, self._series))
        return dict(self._series[metric])

    def _with(self, fields: dict[str, Any]) -> Result:
        result = Result(fields)
        result._series = self._series
        return result
