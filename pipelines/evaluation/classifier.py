"""A classifier's page: its confusion matrix, each class's scores, and its worst mistakes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plait.ops.types import IGNORED
from plait.pipelines.data.batches import Rows
from plait.pipelines.evaluation.scoring import Scores
from plait.pipelines.evaluation.worst import worst_examples
from plait.pipelines.metrics.catalogue import F1, Accuracy, scored_pairs
from plait.pipelines.metrics.evidence import with_interval
from plait.pipelines.pages import render

_MATRIX_CLASSES = 30


@dataclass(frozen=True)
class ClassScores:
    """One row of the table of classes."""

    number: int
    name: str
    examples: int
    predicted: int
    right: int
    f1: float

    @property
    def precision(self) -> float | None:
        return self.right / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.right / self.examples if self.examples else None

    @property
    def errors(self) -> int:
        return self.examples + self.predicted - 2 * self.right


def classifier_page(
    split: str, results: Mapping[str, float], scores: Scores, labels: Sequence[str], examples: Rows
) -> str:
    pairs = scored_pairs(scores.rows[F1.name])
    confusion = Counter(map(tuple, pairs.tolist()))
    classes = _class_scores(pairs, labels)
    troubled = sorted(classes, key=lambda c: -c.errors)[:_MATRIX_CLASSES]
    titles = {f"{split}/{Accuracy.name}": "accuracy", f"{split}/{F1.name}": "macro F1"}
    targets, predictions = scores.rows[F1.name].T
    wrong = np.flatnonzero((targets != predictions) & (targets != IGNORED))
    mistakes = worst_examples(scores, examples, labels, wrong)
    return render(
        "classifier.html",
        title=f"{len(examples):,} {split} examples",
        headline={
            title: with_interval(name, results) for name, title in titles.items() if name in results
        },
        classes=classes,
        shown=sorted(troubled, key=lambda c: c.number),
        confusion=confusion,
        examples=mistakes,
        caption=f"The {len(mistakes)} of {len(wrong)} mistakes with the highest loss.",
    )


def _class_scores(pairs: np.ndarray, labels: Sequence[str]) -> list[ClassScores]:
    """Of each class that is a target or a prediction."""
    targets, predictions = (Counter(column) for column in pairs.T.tolist())
    right = Counter(target for target, prediction in pairs.tolist() if target == prediction)
    names = dict(enumerate(labels))
    classes, f1s = F1().by_class(pairs)
    return [
        ClassScores(c, names.get(c, str(c)), targets[c], predictions[c], right[c], f1)
        for c, f1 in zip(classes.tolist(), f1s, strict=True)
    ]
