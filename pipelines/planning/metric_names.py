"""What a step's metrics are called in its run. The plain names describe the run's model."""

from __future__ import annotations

from plait.pipelines.data.types import Dataset
from plait.pipelines.models.model import Model
from plait.pipelines.models.trained_on import TRAINED_ON
from plait.pipelines.planning.plan import Plan
from plait.pipelines.store.run_model import MAIN_BENCHMARK

# Of several steps with one op, the step with such a name keeps the plain metric names.
_MAIN_STEPS = ("data", "tokenizer", "tokens", "model", "train", "bench")
_RESERVED = {"model", "trainable", "train", "validation", "validation_sample"}


class MetricNames:
    """Puts a step's name before those of its metrics that would pass for the run's model's."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lineage = plan, plan.model.lineage if plan.model else ()
        benchmarks = {name: p.step for name, p in plan.steps.items() if p.step.scored_checkpoint()}
        self._beside_others = set(benchmarks) if len(benchmarks) > 1 else set()
        self._claimants = {MAIN_BENCHMARK} if MAIN_BENCHMARK in benchmarks else set(benchmarks)
        self._splits = {TRAINED_ON, *(step.scored_split() for step in benchmarks.values())}
        self._reserved = self._splits | _RESERVED

        self._readers: set[str] = set()
        """The steps that read the run's model, or what was worked out from it."""
        for name, planned in plan.steps.items():
            sources = self._readers.union(self._lineage[:1])
            if sources & set(planned.inputs.values()) and not isinstance(plan.types[name], Model):
                self._readers.add(name)

        trains = [plan.steps[name].step.trains for name in self._lineage]
        trained_from = trains.index(True) if any(trains) else 0
        self._sized_by = {
            "model/parameters": self._latest_edit(0),
            "trainable/parameters": self._latest_edit(trained_from),
        }

    def of(self, step: str, key: str) -> str:
        if self._sized_by.get(key) == step:
            return key
        if key == "model/parameters" and (step,) == self._lineage[-1:]:
            return "base/parameters"
        ops = [planned.step.op for planned in self._plan.steps.values()]
        has_peers = step in self._beside_others or ops.count(self._plan.steps[step].step.op) > 1
        if step not in _MAIN_STEPS and has_peers:
            return f"{step}/{key}"
        return f"{step}/{key}" if self._is_of_another_model(step, key) else key

    def may_be_benchmarks(self, step: str, name: str) -> bool:
        """Whether a step reports under a name to which a benchmark has the first claim."""
        return step not in self._claimants and name.split("/")[0] in self._splits

    def _is_of_another_model(self, step: str, key: str) -> bool:
        if not self._lineage or key.split("/")[0] not in self._reserved or step == "train":
            return False
        if self._sized_by.get(key):
            return True
        of_data = isinstance(self._plan.types[step], Dataset)
        return not (step in self._lineage or step in self._readers or of_data)

    def _latest_edit(self, skipped: int) -> str | None:
        """Of the steps that build or edit the model, each of which reports its size."""
        steps = (self._plan.steps[name] for name in self._lineage[skipped:])
        return next((each.name for each in steps if each.step.op.startswith("model.")), None)
