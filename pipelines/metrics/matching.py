"""F1 over what a model finds in an example: its entities, or its several labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from plait.ops.types import IGNORED
from plait.pipelines.data.types import LABEL_FLAGS
from plait.pipelines.metrics.catalogue import CLASS_NAMES
from plait.pipelines.metrics.metric import Metric, metric

Item: TypeAlias = tuple[int, int, int]
"""A class's number, and the words from and up to which it reaches."""

_MISSED, _SPURIOUS, _RIGHT = range(3)
_SCHEME = re.compile(r"([BIESLU])(?:[-_](.+))?", re.DOTALL)
_BEGINS, _ENDS = "BSU", "ESLU"


class Matching(Metric):
    """It keeps [examples, items, 4]: each true or predicted item, after which of the two it is."""

    goal, padding = "max", -1

    def details(self, values: np.ndarray, class_names: Sequence[str]) -> dict[str, float]:
        counts = _counts(values)
        missed, spurious, right = counts.sum(0).tolist()
        found = {
            "precision": right / (right + spurious or 1),
            "recall": right / (right + missed or 1),
        }
        for number in np.flatnonzero(counts[: len(class_names)].sum(1)).tolist():
            found[f"f1_class/{self.named(class_names[number])}"] = _f1(counts[number])
        return found

    def named(self, class_name: str) -> str:
        return class_name


@metric("entity_f1")
class EntityF1(Matching):
    """Over all entities, each of which is right only in its exact words and type, as in seqeval."""

    name, reads = "f1", ("targets", "predictions", CLASS_NAMES)
    detail_names = ("precision", "recall", "f1_class")

    def values(self, *read: Any) -> np.ndarray:
        targets, predictions, class_names = read
        parts = [_parts(name) for name in class_names]
        types = [kind for _, kind in parts]
        tags = [(prefix, types.index(kind)) for prefix, kind in parts]
        return _matched(
            [
                [
                    {*_entities([tags[index] for index in ids[own != IGNORED]])}
                    for ids in (own, told)
                ]
                for own, told in zip(targets, predictions, strict=True)
            ]
        )

    def statistic(self, values: np.ndarray) -> float:
        return _f1(_counts(values).sum(0))

    def named(self, class_name: str) -> str:
        return _parts(class_name)[1]

    def describe(
        self, values: np.ndarray, row: Mapping[str, Any], class_names: Sequence[str]
    ) -> dict[str, Any]:
        words = row.get("words", ())
        shown: dict[str, Any] = {"words": " ".join(words) or None, "tags": None}
        for heading, other in (("entities", _SPURIOUS), ("predicted", _MISSED)):
            shown[heading] = [
                f"{' '.join(words[start:end])}: {self.named(class_names[number])}"
                for outcome, number, start, end in values.tolist()
                if outcome not in (other, self.padding)
            ]
        return shown


@metric("label_f1")
class LabelF1(Matching):
    """The mean F1 of the labels that are a target or a prediction."""

    name, reads = "f1", (LABEL_FLAGS, "predictions")
    detail_names = ("f1_micro", "precision", "recall", "f1_class")

    def values(self, *read: Any) -> np.ndarray:
        rows = zip(*read, strict=True)
        return _matched([[{(n, 0, 0) for n in f.nonzero()[0]} for f in both] for both in rows])

    def statistic(self, values: np.ndarray) -> float:
        counts = _counts(values)
        counts = counts[counts.any(1)]
        right = counts[:, _RIGHT]
        return float(np.mean(2 * right / (counts.sum(1) + right))) if len(counts) else math.nan

    def details(self, values: np.ndarray, class_names: Sequence[str]) -> dict[str, float]:
        return {"f1_micro": _f1(_counts(values).sum(0)), **super().details(values, class_names)}

    def describe(
        self, values: np.ndarray, row: Mapping[str, Any], class_names: Sequence[str]
    ) -> dict[str, Any]:
        return {"predicted": [class_names[n] for n in values[values[:, 0] > _MISSED, 1]]}


def _parts(tag: str) -> tuple[str, str]:
    """Its prefix and its type. A tag with no prefix, such as NOUN, is a whole entity."""
    if found := _SCHEME.fullmatch(tag):
        return found[1], found[2] or "entity"
    return ("O", "") if tag == "O" else ("S", tag)


def _entities(tags: Sequence[tuple[str, int]]) -> Iterator[Item]:
    """As the CoNLL script reads prefixes: an I that continues nothing begins an entity."""
    start, before, its_type = 0, "O", 0
    for word, (prefix, kind) in enumerate([*tags, ("O", 0)]):
        if "O" in (before, prefix) or before in _ENDS or prefix in _BEGINS or kind != its_type:
            if before != "O":
                yield its_type, start, word
            start = word
        before, its_type = prefix, kind


def _matched(examples: Sequence[Sequence[Set[Item]]]) -> np.ndarray:
    """From each example's true items and predicted ones."""
    most = max(len(true | told) for true, told in examples)
    values = np.full((len(examples), max(1, most), 4), Matching.padding, np.int32)
    for into, (true, told) in zip(values, examples, strict=True):
        for place, item in enumerate(sorted(true | told, key=lambda item: item[::-1])):
            outcome = _MISSED if item not in told else _RIGHT if item in true else _SPURIOUS
            into[place] = outcome, *item
    return values


def _counts(values: np.ndarray) -> np.ndarray:
    """[classes, 3]: how many items of each were missed, spurious and right."""
    outcomes, classes = values[values[..., 0] != Matching.padding][:, :2].T
    size = 3 * (classes.max(initial=0) + 1)
    return np.bincount(3 * classes + outcomes, minlength=size).reshape(-1, 3)


def _f1(counts: np.ndarray) -> float:
    total = counts.sum() + counts[_RIGHT]
    return float(2 * counts[_RIGHT] / total) if total else math.nan
