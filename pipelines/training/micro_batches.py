"""Which rows of a batch a worker takes, and in how many micro-batches."""

from __future__ import annotations

import math
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np

from plait.backends.process_group import ProcessGroup
from plait.pipelines.context import Context
from plait.pipelines.data.batches import Batch, Examples
from plait.pipelines.data.media.augmentation import augmented
from plait.pipelines.data.sampler import Sampler
from plait.pipelines.models.feed import Feed
from plait.pipelines.training.settings import Training


class Drawn(NamedTuple):
    """One worker's part of one update's batch."""

    micro_batches: list[Batch]
    size: int
    """How many tokens or examples they hold."""
    so_far: dict[str, float]
    """The tokens and epochs of all workers since update 1, as metrics."""


class MicroBatcher:
    """Gives a worker's inputs for any update. They depend on its number and the seed alone."""

    def __init__(
        self,
        settings: Training,
        context: Context,
        group: ProcessGroup,
        examples: Examples,
        feed: Feed,
    ) -> None:
        """`group` is the learner's. Workers beyond it are XLA's, which divides the rows itself."""
        self._examples, self._feed = examples, feed
        self._augment, self._seed = settings.augment, context.seed
        weights = settings.weights(list(examples.sources))
        self._sampler = Sampler(examples, context.seed, settings.batch_size, weights)
        self._epoch = np.array([part.counts.sum() for part in examples.sources.values()])
        self._group, self._together = group, context.team.size // group.size
        share = math.ceil(settings.batch_size / group.size) // self._together
        each = min(settings.fixed_micro_batch or share, share)
        # From the largest share, since under FSDP all workers must have as many.
        self._count = math.ceil(share / each)
        self.rows = each * self._together
        """The most in one micro-batch."""

    def prefetched(self, first: int) -> Generator[Drawn, None, None]:
        """From that update on. Another thread reads each while the one before is trained on."""
        with ThreadPoolExecutor(1, "plait-batches") as thread:
            coming = thread.submit(self, first)
            for update in count(first + 1):
                ready, coming = coming, thread.submit(self, update)
                yield ready.result()

    def __call__(self, update: int) -> Drawn:
        drawn = self._sampler.draw(update)
        batches = [
            augmented(
                self._examples.training_batch(drawn[rows]), self._augment, self._seed, update, rows
            )
            for rows in self._split(np.arange(len(drawn)))
        ]
        size = sum(map(self._examples.count, batches))
        return Drawn(list(map(self._feed, batches)), size, self._so_far())

    def _so_far(self) -> dict[str, float]:
        unit, seen = self._examples.unit, self._sampler.tokens
        figures = {f"train/{unit}": seen.sum(), "train/epochs": seen.sum() / self._epoch.sum()}
        for name, own, epoch in zip(self._examples.sources, seen, self._epoch, strict=True):
            if name:
                figures |= {f"train/{unit}/{name}": own, f"train/epochs/{name}": own / epoch}
        return {name: float(value) for name, value in figures.items()}

    def _split(self, drawn: np.ndarray) -> list[np.ndarray]:
        """Into parts of nearly equal size. Rows that XLA could not divide evenly make one more."""
        own = drawn[self._group.share(len(drawn))]
        even, spare = np.split(own, [len(own) - len(own) % self._together])
        groups = np.array_split(even.reshape(-1, self._together), self._count)
        return [part.reshape(-1) for part in (*groups, spare) if part.size]
