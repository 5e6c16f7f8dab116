"""The step that scores a model on a whole split."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import PositiveInt

from plait.backends.collectives import FrameworkGroup
from plait.backends.parallel import Strategy, refuse_several_workers, refuse_sharding_a_module
from plait.backends.selection import open_backend, traits_of
from plait.errors import InputError, StepError
from plait.ops.graph import Graph
from plait.ops.narrowing import held_as_stored
from plait.ops.types import Precision
from plait.pipelines.artifacts import Artifact, Files
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.types import VALIDATION, Dataset
from plait.pipelines.evaluation.batch_size import default_batch_size, scoring_bytes
from plait.pipelines.evaluation.benchmark import Benchmark, bytes_by_example
from plait.pipelines.evaluation.choice import choose_metrics
from plait.pipelines.evaluation.milestones import BenchmarkStep
from plait.pipelines.evaluation.passages import with_token_losses
from plait.pipelines.evaluation.scoring import Evaluator, scoring_graph
from plait.pipelines.metrics.catalogue import BYTES
from plait.pipelines.metrics.metric import Metric
from plait.pipelines.models.feed import Feed, check_context, check_feed
from plait.pipelines.models.folder import weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.models.preference import PAIR_TOKENS
from plait.pipelines.models.soundness import check_precision
from plait.pipelines.models.trained_on import held_out
from plait.pipelines.step import step


@step("bench.evaluate")
class Evaluate(BenchmarkStep):
    """Score every example of a split once, and report the metrics as `SPLIT/NAME`.

    What the model was trained on is left out or, if that is most of it, named `trained_on/NAME`.
    """

    version = 4

    split: str = VALIDATION
    metrics: tuple[str, ...] | None = None
    """Reported beside `loss`. By default the model's own and its task's."""
    context: PositiveInt | None = None
    """Tokens in a window; by default the model's context."""
    stride: PositiveInt | None = None
    """Tokens from one window to the next; by default `context`, so that none overlap."""
    batch_size: PositiveInt | None = None
    precision: Precision = "fp32"
    workers: PositiveInt = 1
    strategy: Strategy = "ddp"
    """Whether each worker holds all the weights, or a shard of them."""

    def scored_split(self) -> str:
        return self.split

    def team_size(self) -> int:
        return self.workers

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        config = super().identity(inputs)
        return {key: value for key, value in config.items() if key not in ("workers", "strategy")}

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        return [] if self.precision == "fp32" else [inputs["model"].graph(precision=self.precision)]

    def declarations(self, inputs: Mapping[str, Any]) -> list[type]:
        model, data = _for(inputs["model"], inputs["data"]), inputs["data"]
        return [type(metric) for metric in self._metrics(model.graph(), model, data)]

    def peak_bytes(self, setting: Setting, inputs: Mapping[str, Any]) -> int | None:
        model, data, traits = inputs["model"], inputs["data"], traits_of(setting.backend)
        whole, window = model.graph(precision=self.precision), self.context or model.context
        graph = scoring_graph(whole, self._metrics(whole, model, data))
        rows = self.batch_size or default_batch_size(traits, graph, data, window)
        return scoring_bytes(traits, graph, data, window, rows)

    def check(self, setting: Setting, model: Model, data: Dataset) -> Files:
        model = _for(model, data)
        whole = model.graph(precision=self.precision)
        graph = scoring_graph(whole, self._metrics(whole, model, data))
        check_feed(model, graph, data, self.split)
        window = check_context(model, self.context, "bench.context")
        if self.stride and not (data.document and window and self.stride <= window):
            raise InputError(
                f"needs a continuous text and a context of at least {self.stride}",
                place="bench.stride",
            )
        traits_of(setting.backend).refuse_unsupported(graph)
        if self.workers > 1:
            refuse_several_workers(traits_of(setting.backend), "bench.workers")
        if self.workers > 1 and self.strategy == "fsdp":
            refuse_sharding_a_module(graph, "bench.strategy")
        self.check_milestones(model)
        return Files()

    def run(self, context: Context, model: Artifact[Model], data: Artifact[Dataset]) -> None:
        self.score_each(context, model, data=data)

    def score(self, context: Context, model: Artifact[Model], **inputs: Any) -> None:
        data = inputs["data"]
        model = replace(model, type=_for(model.type, data.type))
        with TemporaryDirectory(prefix="plait-") as scratch:
            name, data = held_out(model.path, data, self.split, Path(scratch), context.note)
            self._score(context, model, data, name)

    def _score(
        self, context: Context, model: Artifact[Model], data: Artifact[Dataset], name: str
    ) -> None:
        whole = model.type.graph(precision=self.precision)
        metrics = self._metrics(whole, model.type, data.type)
        whole, passages = with_token_losses(whole, model.type, data.type)
        graph = scoring_graph(whole, [*metrics, *passages])
        check_precision(model.type, graph, data, self.split)
        window = self.context or model.type.context
        examples = open_split(data, self.split, context=window, stride=self.stride)
        backend = open_backend(context.backend)
        context.record(device=backend.device, checkpoint=self.checkpoint, update=model.type.updates)

        weights, team = weights_of(model), context.team
        if isinstance(team, FrameworkGroup) and self.strategy == "fsdp":
            backend = team.sharded_backend()
            team = backend.group
        graph = held_as_stored(graph, weights)
        variables = backend.hold(graph.variables, weights)
        feed = Feed(model.type, data.type, examples, backend.bucket)
        reads_bytes = any(BYTES in metric.reads for metric in metrics)
        sizes = bytes_by_example(model, data.type, self.split, examples) if reads_bytes else None
        labels = model.type.labels or ()
        evaluator = Evaluator(
            backend, graph, metrics, examples, feed, team, sizes, labels, unreported=passages
        )
        reported = scoring_graph(graph, metrics)  # The page is to have no say in how scores round.
        rows = self.batch_size or default_batch_size(backend.traits, reported, data.type, window)
        scores = evaluator(variables, range(len(examples)), rows, context.seed, context.progress)
        results = scores.results(labels)
        if not math.isfinite(results["loss"]):
            raise StepError(f"the {self.split} loss is {results['loss']}")
        if context.team.is_rank_zero:
            Benchmark(model, data, self.split, examples, scores, name).report(context, results)

    def _metrics(self, graph: Graph, model: Model, data: Dataset) -> list[Metric]:
        return choose_metrics(self.metrics, graph, model, data, self.split, "bench.metrics")


def _for(model: Model, data: Dataset) -> Model:
    """One that is being tuned on preferences is a language model on any other data."""
    return model if PAIR_TOKENS in data.columns else model.plain()
