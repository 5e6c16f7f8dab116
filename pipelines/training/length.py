"""How long a training is, in updates, tokens, epochs and FLOPs, whichever of them was given."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.batches import Examples
from plait.pipelines.data.packed import open_training
from plait.pipelines.data.types import TRAIN, Dataset
from plait.pipelines.training.settings import Training


@dataclass(frozen=True)
class Length:
    """The amounts are in `unit`, by source. For rows that differ in length they go by the mean."""

    updates: int
    unit: str
    seen: dict[str, int]
    epoch: dict[str, int]
    """Empty if the data has yet to be read."""

    @staticmethod
    def of(settings: Training, examples: Examples) -> Length:
        epoch = {name: int(part.counts.sum()) for name, part in examples.sources.items()}
        means = {name: Fraction(epoch[name], p.epoch_size) for name, p in examples.sources.items()}
        return Length.by_means(settings, examples.unit, means, epoch)

    @staticmethod
    def expected(
        settings: Training,
        context: int | None,
        data: Dataset,
        fetch: Callable[[], Artifact[Dataset] | None],
    ) -> Length | None:
        """`context` is the model's. Without the data's files, it is known only for windows of a
        stream, and not if it is given in epochs."""
        window = settings.context or context
        if files := fetch():
            return Length.of(settings, open_training(files, window, isolated=settings.isolated))
        if settings.epochs or not (data.document and window):
            return None
        sources = [name for name, each in data.sources.items() if TRAIN in each.splits] or [""]
        return Length.by_means(settings, "tokens", dict.fromkeys(sources, Fraction(window)), {})

    @staticmethod
    def by_means(
        settings: Training, unit: str, means: Mapping[str, Fraction], epoch: dict[str, int]
    ) -> Length:
        """`means` are how many of `unit` an example of each source holds."""
        phases = settings.weights(list(means))
        drawn = {name for weights in phases.values() for name in weights if weights[name]}
        budget = Fraction(settings.tokens or 0)
        if settings.epochs:
            budget = Fraction(str(settings.epochs)) * sum(epoch[name] for name in drawn)
        updates, seen = 0, dict.fromkeys(means, Fraction(0))
        for weights, following in zip(phases.values(), [*phases, None][1:], strict=True):
            shares = {name: Fraction(weight) for name, weight in weights.items()}
            examples = sum(share / means[name] for name, share in shares.items())
            rates = {name: share * settings.batch_size / examples for name, share in shares.items()}
            left = max(0, math.ceil((budget - sum(seen.values())) / sum(rates.values())))
            end = settings.steps or updates + left
            end = min(end, following - 1) if following else end
            seen = {name: seen[name] + rates[name] * (end - updates) for name in seen}
            updates = end
        return Length(updates, unit, {name: round(n) for name, n in seen.items()}, epoch)

    def figures(self, flops_each: float | None) -> dict[str, str]:
        """In words, by label. `flops_each` is the work of training on one of `unit`."""
        total = sum(self.seen.values())
        figures = {"updates": f"{self.updates:,}", self.unit: f"{total:,}"}
        for name, size in self.epoch.items():
            of = f" of {name}" if name else ""
            figures[f"{self.unit} in an epoch{of}"] = f"{size:,}"
            figures[f"epochs{of}"] = f"{self.seen[name] / size:,.2f}"
        return figures | ({"matmul FLOPs": f"{total * flops_each:.2e}"} if flops_each else {})
