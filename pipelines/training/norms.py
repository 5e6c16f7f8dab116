"""Each layer's gradient, weight and activation norms, as series."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from plait.backends.interpreter import Array
from plait.backends.learner import Learner, MicroBatches, Outcome
from plait.backends.probing import ActivationSummariser, ArraySummariser, Summary, merged
from plait.ops.probes import Probe
from plait.pipelines.checkpoints.series import Series


@dataclass
class Watcher:
    """Looks at what an update of a learner begins with, and at its gradients."""

    learner: Learner
    layers_only: bool

    def activations(self, micro_batches: MicroBatches, seed: int) -> dict[Probe, Summary]:
        """With the random draws that the update is about to make."""
        learner = self.learner
        seeds = (learner.micro_batch_seed(seed, index) for index in range(len(micro_batches)))
        return self._activations(learner.state(), zip(micro_batches, seeds, strict=True))

    def step(
        self, micro_batches: MicroBatches, lr: float, seed: int
    ) -> tuple[Outcome, dict[str, Summary]]:
        """The learner's own, with the gradients of the loss's sum, from before clipping."""
        gradients: dict[str, Summary] = {}

        def watch(arrays: Mapping[str, Array]) -> None:
            if arrays:  # A Hebbian rule has none.
                gradients.update(self._gradients(arrays))

        return self.learner.watched_step(micro_batches, lr, seed, watch), gradients

    @cached_property
    def _activations(self) -> ActivationSummariser:
        learner = self.learner
        return ActivationSummariser(
            learner.backend, learner.graph, learner.group, layers_only=self.layers_only
        )

    @cached_property
    def _gradients(self) -> ArraySummariser:
        return summariser_of(self.learner, self.learner.update.differentiated)


def summariser_of(learner: Learner, names: Iterable[str]) -> ArraySummariser:
    variables = learner.graph.variables
    return ArraySummariser(learner.backend, {name: variables[name] for name in names})


class Norms:
    """Makes a learner's updates, and logs the norms of the first and of one in `every`."""

    def __init__(self, learner: Learner, series: Series, every: int | None) -> None:
        self._learner, self._series, self._every = learner, series, every
        self._watcher = Watcher(learner, layers_only=True)

    def step(self, update: int, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        learner = self._learner
        if not self._every or (update > 1 and update % self._every):
            return learner.step(micro_batches, lr, seed)
        weights = self._weights(learner.state())
        activations = self._watcher.activations(micro_batches, seed)
        outcome, gradients = self._watcher.step(micro_batches, lr, seed)
        count = float(learner.backend.fetch(outcome.count)) or 1

        figures = {}
        for layer, summary in _by_layer(gradients).items():
            figures[f"train/gradient_norm/{layer}"] = math.sqrt(summary.squares) / count
        for layer, summary in _by_layer(weights).items():
            figures[f"train/weight_norm/{layer}"] = math.sqrt(summary.squares)
        for layer, summary in merged((p.origin.path, s) for p, s in activations.items()).items():
            figures[f"train/activation_rms/{layer}"] = math.sqrt(summary.squares / summary.size)
        # MLflow would store infinity as 1.8e308, and so flatten the rest of the curve.
        self._series.add(update, {name: x for name, x in figures.items() if math.isfinite(x)})
        return outcome

    @cached_property
    def _weights(self) -> ArraySummariser:
        return summariser_of(self._learner, self._learner.graph.trainable)


def _by_layer(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    """A layer's weight and bias count together."""
    return merged((name.rpartition(".")[0] or name, each) for name, each in summaries.items())
