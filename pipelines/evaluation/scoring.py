"""Runs a model over examples, and gathers each metric's values."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from plait.backends.interface import Backend, Result, derive_seed
from plait.backends.interpreter import Array
from plait.backends.process_group import ALONE, ProcessGroup
from plait.errors import InputError, Stopped
from plait.ops.graph import Graph
from plait.ops.passes import select
from plait.pipelines.data.batches import Examples
from plait.pipelines.metrics.catalogue import BYTES, CLASS_NAMES
from plait.pipelines.metrics.metric import Mean, Metric, OutputMean, all_metrics, stacked
from plait.pipelines.models.feed import Feed


def own_metrics(graph: Graph) -> list[Metric]:
    """The outputs that are a sum and a count: the loss, and whatever else the model tallies."""
    names = [name.removesuffix(".sum") for name in graph.outputs if name.endswith(".sum")]
    means = [OutputMean(name) for name in names if f"{name}.count" in graph.outputs]
    if not any(mean.name == "loss" for mean in means):
        raise InputError(
            "has no `loss` that is a sum and a count",
            place="model.outputs",
            hint="make one with objective.mean, objective.language_model or the like",
        )
    declared = {(cls.name, cls.reads): cls() for cls in all_metrics().values()}
    return [declared.get((mean.name, mean.reads), mean) for mean in means]


def scoring_graph(graph: Graph, metrics: Sequence[Metric] = ()) -> Graph:
    """The part of a model that gives its own metrics, and what these others read."""
    read = {name for metric in (*own_metrics(graph), *metrics) for name in metric.reads}
    return select(graph, [name for name in graph.outputs if name in read])


@dataclass(frozen=True)
class Scores:
    """Each metric's values, in the order of the examples."""

    metrics: Sequence[Metric]
    rows: dict[str, np.ndarray]
    sources: dict[str, Scores] = field(default_factory=dict)
    """The same for each source of a mixture."""

    @property
    def count(self) -> float:
        """How many targets were scored."""
        return float(self.rows["loss"][:, 1].sum())

    def results(self, class_names: Sequence[str] = ()) -> dict[str, float]:
        found: dict[str, float] = {}
        for metric in self.metrics:
            values = self.rows[metric.name]
            counted_nothing = isinstance(metric, Mean) and not values[:, 1].any()
            if not counted_nothing:
                found[metric.name] = float(metric.statistic(values))
                found |= metric.details(values, class_names)
        return found


class _Queued(NamedTuple):
    """A batch that the device has been given, and whose results have not been read."""

    indices: Sequence[int]
    columns: Mapping[str, np.ndarray]
    result: Result
    nbytes: int


def _is_full(queued: Sequence[_Queued]) -> bool:
    """Reading a result waits for all that is queued, so many batches are read together."""
    return len(queued) >= 32 or sum(batch.nbytes for batch in queued) >= 64 * 2**20


class Evaluator:
    """Scores any weights of one model on the examples of one split."""

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        metrics: Sequence[Metric],
        examples: Examples,
        feed: Feed,
        team: ProcessGroup = ALONE,
        sizes: np.ndarray | None = None,
        class_names: Sequence[str] = (),
        stopping: Callable[[], bool] = lambda: False,
        unreported: Sequence[Metric] = (),
    ) -> None:
        """`sizes` are the examples' bytes, if a metric reads them.

        If any worker is `stopping`, all raise `Stopped`. Of the `unreported`, only values are kept.
        """
        self._kept = [*metrics, *unreported]
        self.graph, self.examples = scoring_graph(graph, self._kept), examples
        self._backend, self._execute = backend, backend.compile(self.graph)
        self._metrics, self._feed, self._team = metrics, feed, team
        self._sizes, self._class_names, self._stopping = sizes, class_names, stopping

    def __call__(
        self,
        variables: Mapping[str, Array],
        indices: Sequence[int],
        batch_size: int,
        seed: int,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Scores:
        """`indices` are in order. No batch has examples of two sources."""
        sources = {}
        for name, own in self.examples.by_source().items():
            part = indices[bisect_left(indices, own.start) : bisect_left(indices, own.stop)]
            sources[name] = self._of_source(variables, part, batch_size, seed, progress)
        if "" in sources:
            return sources[""]
        return Scores(self._metrics, self._joined([s.rows for s in sources.values()]), sources)

    def _of_source(
        self,
        variables: Mapping[str, Array],
        indices: Sequence[int],
        batch_size: int,
        seed: int,
        progress: Callable[[int, int], None],
    ) -> Scores:
        """Workers take whole batches, so their number changes no example's score."""
        team = self._team
        parts: list[dict[str, np.ndarray]] = []
        queued: list[_Queued] = []
        batches = [indices[at : at + batch_size] for at in range(0, len(indices), batch_size)]
        own = [batches[number] for number in team.share(len(batches))]
        examples = sum(map(len, own))
        for turn in range(math.ceil(len(batches) / team.size)):
            if any(team.gather(b"stop" * self._stopping())):
                raise Stopped("stopped while scoring")
            with team.checking():
                if turn < len(own):
                    queued.append(self._queue(variables, own[turn], seed))
                    if turn + 1 == len(own) or _is_full(queued):
                        parts += map(self._score, queued)
                        queued.clear()
                    progress(min((turn + 1) * batch_size, examples), examples)
                elif self._backend.group.size > 1:  # The others need this worker's shards.
                    self._queue(variables, batches[0], seed)
        rows = self._joined(parts)
        if self._team.size > 1:
            rows = self._joined(self._team.gather_arrays(rows))
        scores = Scores(self._metrics, rows)
        if not (rows and scores.count):
            raise InputError("there is nothing to score: no example has a target")
        return scores

    def _queue(self, variables: Mapping[str, Array], indices: Sequence[int], seed: int) -> _Queued:
        """It does not wait for the device."""
        columns = self.examples.batch(indices)
        batch = self._feed(columns)
        inputs = self._backend.feed(self.graph, batch)
        result = self._execute({**variables, **inputs}, derive_seed(seed, indices[0]))
        as_fed = {self._feed.columns[name]: array for name, array in batch.items()}
        nbytes = sum(array.nbytes for array in (*columns.values(), *result.outputs.values()))
        return _Queued(indices, {**columns, **as_fed}, result, nbytes)

    def _score(self, queued: _Queued) -> dict[str, np.ndarray]:
        """Only the metrics' values outlive this, so they may read outputs as large as logits."""
        indices, columns, result, _ = queued
        self._backend.verify(self.graph, result.checks)
        outputs = {name: self._backend.fetch(array) for name, array in result.outputs.items()}
        readable: dict[str, Any] = {**columns, **outputs, CLASS_NAMES: self._class_names}
        if self._sizes is not None:
            readable[BYTES] = self._sizes[list(indices)]
        return {metric.name: _values(metric, readable, len(indices)) for metric in self._kept}

    def _joined(self, parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """A worker that had no batch has no values."""
        parts = [part for part in parts if part]
        if not parts:
            return {}
        rows = {}
        for metric in self._kept:
            values = [part[metric.name] for part in parts]
            if metric.padding is None and len({each.shape[1:] for each in values}) > 1:
                raise InputError(
                    f"the values of metric {metric.id!r} differ in shape from batch to batch",
                    hint="reduce each example to a fixed number of them, or give it a `padding`",
                )
            rows[metric.name] = stacked(values, metric.padding)
        return rows


def _values(metric: Metric, readable: Mapping[str, Any], examples: int) -> np.ndarray:
    # A copy, since a view of an output would keep all of that in memory.
    values = np.array(metric.values(*(readable[name] for name in metric.reads)))
    # A model may give one sum for its whole batch. The mean is then right, and has no interval.
    by_example = values.shape[:1] == (examples,) or isinstance(metric, Mean)
    if not by_example or values.dtype.kind not in "biuf":
        raise InputError(
            f"metric {metric.id!r} gave {values.dtype}{list(values.shape)} for {examples} examples",
            hint="`values` must give numbers, with one row for each example",
        )
    return values
