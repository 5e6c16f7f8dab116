"""The built-in metrics."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.ops.types import IGNORED
from plait.pipelines.metrics.metric import Mean, Metric, metric

BYTES, CLASS_NAMES = "bytes", "class_names"
"""What a metric can read besides outputs and columns: the UTF-8 size of the text that each
example's targets stand for, and the model's labels in the order of their ids."""


@metric("loss")
class Loss(Mean):
    """The model's objective, as in evaluation: without smoothing or penalties."""

    goal, reads = "min", ("loss.sum", "loss.count")
    has_interval, has_bits_per_byte = False, True


@metric("accuracy")
class Accuracy(Mean):
    """The share of targets that were predicted, as the model's objective counts them."""

    goal, reads = "max", ("accuracy.sum", "accuracy.count")
    is_share = True


@metric("f1")
class F1(Metric):
    """The mean F1 of the classes that are a target or a prediction, as in scikit-learn."""

    goal, padding, detail_names = "max", IGNORED, ("f1_micro", "f1_class")

    def values(self, *read: Any) -> np.ndarray:
        return super().values(*read).astype(np.int64)

    def statistic(self, values: np.ndarray) -> float:
        by_class = self.by_class(values)[1]
        return float(by_class.mean()) if by_class.size else math.nan

    def details(self, values: np.ndarray, class_names: Sequence[str]) -> dict[str, float]:
        targets, predictions = scored_pairs(values).T
        named = {
            f"f1_class/{class_names[number]}": f1
            for number, f1 in zip(*self.by_class(values), strict=True)
            if number < len(class_names)
        }
        return {"f1_micro": np.mean(targets == predictions), **named}

    def describe(
        self, values: np.ndarray, row: Mapping[str, Any], class_names: Sequence[str]
    ) -> dict[str, Any]:
        if values.ndim > 1:  # It has a target for each token.
            return {}
        return {"predicted": dict(enumerate(class_names)).get(values[1], str(values[1]))}

    def by_class(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes that occur, and the F1 of each: 2 TP / (2 TP + FP + FN)."""
        pairs = scored_pairs(values)
        mentions = np.bincount(pairs.ravel())
        right = np.bincount(pairs[pairs[:, 0] == pairs[:, 1], 0], minlength=len(mentions))
        classes = np.flatnonzero(mentions)
        return classes, 2 * right[classes] / mentions[classes]


@metric("perplexity")
class Perplexity(Mean):
    """The exponential of the loss."""

    goal, reads, brings = "min", Loss.reads, ("bits_per_byte",)
    presumes = ("targets", "predictions")  # A loss that comes without them may be no cross-entropy.
    has_bits_per_byte = True

    def statistic(self, values: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().statistic(values)))


@metric("bits_per_byte")
class BitsPerByte(Mean):
    """The summed loss in bits, over the size of the text. It compares across tokenizers."""

    goal, reads = "min", ("loss.sum", BYTES)
    per_token, has_bits_per_byte = False, True

    def values(self, *read: Any) -> np.ndarray:
        nats, sizes = (np.asarray(array, np.float64) for array in read)
        if nats.shape != sizes.shape:  # The model does not give one sum for each row.
            nats, sizes = nats.sum(), sizes.sum()
        return super().values(nats / math.log(2), sizes)


def scored_pairs(values: np.ndarray) -> np.ndarray:
    """[targets, 2]: each target that is scored and its prediction, from the values of `F1`."""
    pairs = values.reshape(-1, 2)
    return pairs[pairs[:, 0] != IGNORED]
