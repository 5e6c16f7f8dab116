"""The examples that a model did worst on, whatever its task."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.pipelines.data.batches import Rows
from plait.pipelines.evaluation.scoring import Scores
from plait.pipelines.metrics.evidence import with_interval
from plait.pipelines.pages import figure, render

WORST_PAGE, SHOWN = "worst.html", 20
_CHARACTERS, _THUMBNAIL = 600, 64


@dataclass(frozen=True)
class Example:
    """One row of the table."""

    row: int
    cells: Mapping[str, object]
    """By heading: texts, numbers and lists of texts."""
    picture: str | None = None
    """A PNG in base 64."""

    def shown(self, heading: str) -> str:
        cell = self.cells.get(heading, "")
        if isinstance(cell, float):
            return figure(cell)
        text = "\n".join(map(str, cell)) if isinstance(cell, list | tuple) else str(cell)
        return f"{text[:_CHARACTERS]} …" if len(text) > _CHARACTERS else text


class Piece(NamedTuple):
    """The text of a token, or of the tokens that share a character."""

    text: str
    loss: float | None
    """None outside the passage, and for what is not scored."""


@dataclass(frozen=True)
class Passage:
    """One row of a language model's table."""

    source: str
    example: int
    """Within its source."""
    loss: float
    pieces: Sequence[Piece]


def worst_page(
    title: str, results: Mapping[str, float], names: Sequence[str], caption: str,
    examples: Sequence[Example], passages: Sequence[Passage] = (),
) -> str:  # fmt: skip
    """`names` are those of `results` that head the page, and `caption` says which examples."""
    headline = {name: with_interval(name, results) for name in names if name in results}
    shown = {"caption": caption, "examples": examples, "passages": passages}
    template = "passages.html" if passages else WORST_PAGE
    return render(template, title=title, headline=headline, **shown)


def worst_examples(
    scores: Scores, examples: Rows, class_names: Sequence[str], among: np.ndarray | None = None
) -> list[Example]:
    """Those with the highest mean loss, each with its cells and what the metrics say of it."""
    sums, counts = scores.rows["loss"].T
    if len(sums) != len(examples):  # The model gives one loss for a whole batch.
        return []
    losses = sums / np.where(counts > 0, counts, 1)
    among = np.flatnonzero(counts) if among is None else among
    rows = among[np.argsort(-losses[among], kind="stable")[:SHOWN]].tolist()
    metrics = [metric for metric in scores.metrics if len(scores.rows[metric.name]) == len(sums)]
    found = []
    for row, cells in zip(rows, examples.raw(rows), strict=True):
        shown = {"loss": float(losses[row]), **cells}
        for metric in metrics:
            shown |= metric.describe(scores.rows[metric.name][row], cells, class_names)
        picture = next(filter(None, map(_thumbnail, examples.batch([row]).values())), None)
        found.append(Example(row, {k: v for k, v in shown.items() if v is not None}, picture))
    return found


def _thumbnail(images: np.ndarray) -> str | None:
    """Of a batch of one, if it is [1, 1 or 3, height, width] bytes."""
    if images.dtype != np.uint8 or images.shape[:-2] not in ((1, 1), (1, 3)):
        return None
    from PIL import Image

    pixels = images[0, 0] if images.shape[1] == 1 else images[0].transpose(1, 2, 0)
    picture = Image.fromarray(pixels)
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
