"""How a training batch is drawn. An epoch visits each row, or each window of a stream, once.

A batch is a function of the seed and the update alone, and no table of the order is kept. The
sources of a mixture each go through their own epochs, and take turns by their weights.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import numpy as np

from plait.pipelines.data.batches import Examples

_ROUNDS = 6
_SKIPPED_AT_ONCE = 1 << 16
_SHUFFLED_AT_ONCE = 1 << 10


class Epochs:
    """The endless order in which one source's examples are visited, epoch after epoch."""

    def __init__(self, examples: Examples, seed: int, name: str = "") -> None:
        self._examples = examples
        self._key = _hash(np.array([seed % 2**64], np.uint64), zlib.crc32(name.encode()))
        self._first, self._ahead = 0, np.empty(0, np.int64)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """What `Examples.training_batch` takes, for these places in the order."""
        return self._examples.in_epoch(*self._shuffled(positions))

    def between(self, start: int, stop: int) -> np.ndarray:
        """`at` for a range. It works ahead, since many places take hardly longer than a few."""
        if start < self._first or stop > self._first + len(self._ahead):
            self._first, self._ahead = start, self.at(np.arange(start, stop + _SHUFFLED_AT_ONCE))
        return self._ahead[start - self._first : stop - self._first]

    def counts(self, positions: np.ndarray) -> np.ndarray:
        """How many tokens the examples at these places hold."""
        counts = self._examples.counts
        all_alike = counts.strides == (0,)
        return counts[0 * positions if all_alike else self._shuffled(positions)[0]]

    def _shuffled(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = self._examples.epoch_size
        epochs, numbers = np.divmod(positions, size)
        keys = _hash(self._key, epochs)
        return permute(numbers, size, keys), keys


class Sampler:
    """Draws the batch of any update. How far each source has come is counted again if need be."""

    def __init__(
        self,
        examples: Examples,
        seed: int,
        batch_size: int,
        phases: Mapping[int, Mapping[str, float]] | None = None,
    ) -> None:
        """`phases` has the sources' weights from each update at which they change, and from 1."""
        self._sources = {name: Epochs(part, seed, name) for name, part in examples.sources.items()}
        self._phases = phases or {1: dict.fromkeys(self._sources, 1)}
        self._batch_size = batch_size
        self._rewind()

    def draw(self, update: int) -> np.ndarray:
        """The examples of all workers together. Updates count from 1."""
        if update < self._next:
            self._rewind()
        while self._next < update:
            far = self._next + math.ceil(_SKIPPED_AT_ONCE / self._batch_size)
            self._advance(min(update, far, *(n for n in self._phases if n > self._next)))
        before, turns = self.examples, self._advance(update + 1)
        drawn = np.empty(self._batch_size, np.int64)
        for number, source in enumerate(self._sources.values()):
            own = source.between(before[number], self.examples[number])
            drawn[turns == number] = own * len(self._sources) + number
        return drawn

    def _rewind(self) -> None:
        self._next = 1
        self.examples = self.tokens = self._before_phase = np.zeros(len(self._sources), np.int64)
        """How many each source has given, up to and with the last draw."""

    def _advance(self, until: int) -> np.ndarray:
        """The source of each example before that update, which is within one phase.

        It is weighted fair queueing: an example is due when the tokens of its source, up to its
        middle and divided by the source's weight, are the fewest.
        """
        if self._next in self._phases:
            self._weights = np.array([self._phases[self._next][name] for name in self._sources])
            self._before_phase = self.tokens
        ahead = np.arange((until - self._next) * self._batch_size)
        starts = zip(self._sources.values(), self.examples, strict=True)
        counts = np.array([source.counts(start + ahead) for source, start in starts])
        middles = (self.tokens - self._before_phase)[:, None] + counts.cumsum(1) - counts / 2
        with np.errstate(divide="ignore"):
            due = middles / self._weights[:, None]
        turns = np.argsort(due, axis=None, kind="stable")[: len(ahead)] // len(ahead)
        taken = np.bincount(turns, minlength=len(counts))
        self.tokens = self.tokens + counts.sum(1, where=ahead < taken[:, None])
        self.examples, self._next = self.examples + taken, until
        return turns


def permute(numbers: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each number goes in the shuffle of `range(size)` that its key stands for.

    It is a Feistel network on a grid that just holds `size`. A number that lands in a spare cell
    goes through again (Black and Rogaway, "Ciphers with Arbitrary Finite Domains").
    """
    width = math.isqrt(size - 1) + 1
    height = (size + width - 1) // width
    row, column = np.divmod(numbers.astype(np.uint64), np.uint64(width))
    for turn in range(_ROUNDS):
        key = _hash(keys, turn)
        row = (row + _hash(key, column) % height) % height
        column = (column + _hash(~key, row) % width) % width
    moved: np.ndarray = (row * width + column).astype(np.int64)
    if (spare := moved >= size).any():
        moved[spare] = permute(moved[spare], size, keys[spare])
    return moved


def _hash(keys: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Output number `values` of the SplitMix64 generators that `keys` seed."""
    bits = keys + (np.array(values, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> 31)
