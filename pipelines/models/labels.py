"""Which of a model's classes each of a data set's labels is. Each numbers them in its own way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from plait.errors import InputError
from plait.pipelines.data.labels import class_name
from plait.pipelines.data.types import LABEL, Dataset
from plait.pipelines.models.model import Model


def renumbering(model: Model, data: Dataset) -> dict[str, np.ndarray]:
    """For the data's column of classes, if both have classes: the model's number for each."""
    if not (model.labels and data.labels):
        return {}
    if not data.labelled:  # Tags and the like were numbered as they were encoded.
        if data.labels != model.labels:
            raise InputError(
                "the data was encoded with other classes than the model's",
                hint="give the model as the `tokenizer` input of tokenizer.encode",
            )
        return {}
    named = _by_name(model.labels, data.labels)
    if len(named) == len(data.labels):
        return {LABEL: np.array([named[label] for label in data.labels])}
    numbers = {str(index): index for index in range(len(model.labels))}
    if numbers.keys() >= set(data.labels) and not any(name.isdigit() for name in model.labels):
        _check_numbering(model, data.labels)
        return {LABEL: np.array([numbers[label] for label in data.labels])}
    unknown = [label for label in data.labels if label not in named]
    raise InputError(
        f"the data has labels that the model does not know: {unknown[:10]}",
        hint=f"the model's labels are {list(model.labels[:20])}",
    )


def extended(classes: Sequence[str], labels: Sequence[str]) -> tuple[str, ...] | None:
    """A head's classes, and after them the labels that it lacks. None if it is for other data."""
    named = _by_name(classes, labels)
    added = [label for label in labels if label not in named]
    # Among ImageNet's thousand classes, any new data finds a few of its own names by chance.
    # And every set of entity tags has an O.
    by_chance = added and (len(named) < len(classes) / 10 or named.keys() == {"O"})
    return (*classes, *added) if named and not by_chance else None


def _by_name(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """The labels that name a class, exactly or else as the only one with that spelling."""
    exact = {name: index for index, name in enumerate(classes)}
    alike = defaultdict(list)
    for name, index in exact.items():
        alike[_spelling(name)].append(index)
    found = {}
    for label in labels:
        if label in exact:
            found[label] = exact[label]
        elif len(candidates := alike[_spelling(label)]) == 1:
            found[label] = candidates[0]
    return found


def _spelling(name: str) -> str:
    """Without letter case, surrounding spaces, or a whole number's `.0`."""
    return class_name(name).casefold()


def _check_numbering(model: Model, labels: Sequence[str]) -> None:
    """Numbers stand for named classes only where a config.json has said which is which."""
    classes = model.labels or ()
    if not (model.lineage and model.lineage.labels == classes):
        raise InputError(
            f"the data's labels are the numbers {list(labels[:10])}, but the model was trained on "
            f"the names {list(classes[:20])}, and nothing says which number is which name",
            hint="write the names in the data's label column",
        )
    unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(classes))
    # With some numbers absent, the file may count from 1, or leave out a class in the middle.
    if len(classes) > 2 and len(labels) < len(classes) and not unnamed:
        numbered = dict(enumerate(classes[:20]))
        raise InputError(
            f"the data's labels are {list(labels[:10])}, which are only some of the model's "
            f"{numbered}, and so may be numbered in another way",
            hint="write the names in the data's label column; or if the numbers are the model's, "
            f"list all from 0 to {len(classes) - 1} in data.classes",
        )
