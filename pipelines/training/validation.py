"""Validation during training, which is what "best" is judged by."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from plait.backends.interface import derive_seed
from plait.backends.interpreter import Array
from plait.backends.learner import Learner
from plait.errors import InputError, suggest
from plait.ops.graph import Graph
from plait.ops.narrowing import held_as
from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.checkpoint import Checkpoint
from plait.pipelines.checkpoints.saving import CheckpointWriter
from plait.pipelines.context import Context
from plait.pipelines.data.batches import Batch, open_split
from plait.pipelines.data.types import VALIDATION, Dataset
from plait.pipelines.evaluation.benchmark import bytes_by_example
from plait.pipelines.evaluation.choice import choose_metrics
from plait.pipelines.evaluation.scoring import Evaluator, own_metrics, scoring_graph
from plait.pipelines.metrics.catalogue import BYTES
from plait.pipelines.metrics.metric import Metric
from plait.pipelines.models.feed import Feed, check_feed
from plait.pipelines.models.folder import open_model
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import open_weights
from plait.pipelines.store.run_model import BEST
from plait.pipelines.training.settings import Training


class Criterion(NamedTuple):
    """What `checkpoint.metric` names."""

    source: str
    """One of a mixture's, or "" for the whole split."""
    metric: Metric

    @staticmethod
    def of(settings: Training, graph: Graph, model: Model, data: Dataset) -> Criterion:
        place = "checkpoint.metric"
        source, _, name = settings.checkpoint.metric.removeprefix(f"{VALIDATION}/").rpartition("/")
        scored = [n for n, each in data.sources.items() if VALIDATION in each.splits]
        if source and source not in scored:
            cause = f"there is no source {source!r} with a validation split"
            raise InputError(cause, place=place, hint=suggest(source, scored))
        chosen = choose_metrics([name], graph, model, data, VALIDATION, place)
        metric = next(each for each in chosen if name in (each.id, each.name))
        if not metric.goal:
            cause = f"{name!r} does not say whether it is better low or high"
            raise InputError(cause, place=place, hint="declare it with @plait.metric")
        return Criterion(source, metric)

    def beside_own(self, graph: Graph) -> list[Metric]:
        """The metrics that training validates with."""
        return list({each.name: each for each in (*own_metrics(graph), self.metric)}.values())


def check_validation(settings: Training, model: Model, data: Dataset) -> None:
    if settings.eval_every:
        graph = model.graph()
        metrics = Criterion.of(settings, graph, model, data).beside_own(graph)
        check_feed(model, scoring_graph(graph, metrics), data, VALIDATION)
    elif settings.patience or settings.checkpoint.metric != "loss":
        place = "train.patience" if settings.patience else "checkpoint.metric"
        raise InputError("training never validates", place=place, hint="set train.eval_every")


class Validation(NamedTuple):
    """The metrics of one evaluation, and the two of them that training acts on."""

    results: dict[str, float]
    loss: float
    score: float


class Validator:
    """Scores weights on the held-out examples, or on an evenly spread sample of each source."""

    def __init__(
        self,
        settings: Training,
        context: Context,
        learner: Learner,
        described: Artifact[Model],
        data: Artifact[Dataset],
        name: str,
        batch_size: int,
    ) -> None:
        """`name` is what the whole split's metrics are reported under."""
        self._context, self._learner, self._batch_size = context, learner, batch_size
        model, self._name = described.type, name
        examples = open_split(data, VALIDATION, context=settings.context or model.context)
        graph, backend = model.graph(precision=settings.precision), learner.backend
        graph = held_as(graph, {name: v.dtype for name, v in learner.graph.parameters.items()})
        feed = Feed(model, data.type, examples, backend.bucket)
        self._criterion = Criterion.of(settings, graph, model, data.type)
        metrics, labels = self._criterion.beside_own(graph), model.labels or ()
        reads_bytes = BYTES in self._criterion.metric.reads
        sizes = (
            bytes_by_example(described, data.type, VALIDATION, examples) if reads_bytes else None
        )
        self._evaluator = Evaluator(
            backend, graph, metrics, examples, feed, learner.group, sizes, labels, context.stopping
        )
        self.graph, self._feed = self._evaluator.graph, feed
        self._patience = settings.patience or sys.maxsize
        self._indices: list[int] = []
        self._sampled: set[str] = set()
        for source, own in examples.by_source().items():
            count = min(len(own), settings.eval_examples or len(own))
            self._indices += [own[i * len(own) // count] for i in range(count)]
            self._sampled |= {"", source} if count < len(own) else set()

    def __call__(self, variables: Mapping[str, Array]) -> Validation:
        whole = self._evaluator(variables, self._indices, self._batch_size, self._context.seed)
        found = {
            source: scores.results() for source, scores in {"": whole, **whole.sources}.items()
        }
        results: dict[str, float] = {}
        for source, values in found.items():
            split = f"{self._name}_sample" if source in self._sampled else self._name
            prefix = f"{split}/{source}" if source else split
            results |= {f"{prefix}/{name}": value for name, value in values.items()}
        score = found[self._criterion.source].get(self._criterion.metric.name, math.nan)
        return Validation(results, found[""]["loss"], score)

    def batches(self) -> Iterator[tuple[Batch, int]]:
        """The inputs that it scores on, each with its seed."""
        for at in range(0, len(self._indices), self._batch_size):
            own = self._indices[at : at + self._batch_size]
            seed = derive_seed(self._context.seed, own[0])
            yield self._feed(self._evaluator.examples.batch(own)), seed

    def is_better(self, score: float, best: float) -> bool:
        return score < best if self._criterion.metric.goal == "min" else score > best

    def adopt_best(self, start: Checkpoint, writer: CheckpointWriter) -> bool:
        """Make a checkpoint's best model this run's, and say whether it scores as it did.

        It is scored again, since it may have been validated on other data or with other settings.
        """
        before = start.position.best_score
        if before is None:
            return False
        variables, update = self._best_in(start, writer)
        now = self(variables).score
        if math.isclose(now, before, rel_tol=1e-5, abs_tol=1e-6):
            # Rounding must not set a resumed run apart.
            writer.keep_as_best(variables, update, before)
            writer.best.stale = min(start.position.stale, self._patience - 1)
            return True
        writer.keep_as_best(variables, update, now)
        self._context.note(
            f"the checkpoint's best model scores {now:.4f} on this run's "
            f"validation, and scored {before:.4f} on its own"
        )
        return False

    def restore_best(self, start: Checkpoint, writer: CheckpointWriter) -> None:
        """From a checkpoint of this very training, which validated as it does."""
        if (start.path / BEST).is_dir():
            score = start.position.best_score
            writer.keep_as_best(*self._best_in(start, writer), math.nan if score is None else score)
            writer.best.stale = start.position.stale

    def _best_in(self, start: Checkpoint, writer: CheckpointWriter) -> tuple[dict[str, Array], int]:
        learner, update = self._learner, open_model(start.path / BEST).type.updates
        stored = open_weights(start.path / BEST, learner.graph.variables)
        moved = {n: v for n, v in learner.graph.variables.items() if n not in writer.frozen}
        return learner.state() | learner.backend.hold(moved, stored), update
