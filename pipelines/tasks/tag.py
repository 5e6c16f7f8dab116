"""Tagging each word of a sentence, as with named entities or parts of speech."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from plait.errors import InputError
from plait.ops.types import IGNORED
from plait.pipelines.data.task import Cells, Encoded, Encoder, LoadedModel, PerToken, Task, task
from plait.pipelines.data.types import TAG_IDS

_ENOUGH_TO_TELL = 50


@task("tag")
class Tag(Task):
    """A word's tag is told from its first token, and its other tokens are not scored."""

    given, answers = {"words": Task.WORDS}, {"tags": Task.TAGS}
    columns = {"tokens": PerToken(), TAG_IDS: PerToken(pad=IGNORED)}
    head = """
    std: 0.02
    head_dropout: $dropout
    inputs: {tag_ids: {dtype: int64, shape: [batch, time]}}
    graph:
      head_drop: {op: math.dropout, in: hidden, config: {p: $head_dropout}}
      head: {op: projection.linear, in: head_drop, config: {out_features: $classes, init: {std: $std}}}
      objective: {op: objective.language_model, in: [head, tag_ids]}
    outputs: {logits: head, loss: objective.loss, accuracy: objective.accuracy,
              predictions: objective.predictions, targets: objective.targets}
    """  # noqa: E501
    metrics = ("entity_f1",)
    predicts = {"tags": list[str]}

    def check(self, row: Cells) -> None:
        words, tags = row["words"], row["tags"]
        if len(words) != len(tags) or not words:
            raise InputError(f"the row has {len(words)} word(s) and {len(tags)} tag(s)")
        if numbers := [tag for tag in tags if tag.lstrip("-").isdecimal()]:
            raise InputError(
                f"the tag {numbers[0]} is a number, which does not say where entities begin",
                hint="list the tags' names from number 0 on, as in data.classes=[O,B-PER,I-PER]",
            )

    def encode(self, rows: Sequence[Cells], encoder: Encoder) -> Sequence[Encoded]:
        if len(rows) > _ENOUGH_TO_TELL and all(len(row.get("tags", ())) == 1 for row in rows):
            hint = "if each line is a word of a longer sentence, set data.format=conll"
            raise InputError("every sentence has only one word", hint=hint)
        return list(self._encoded(rows, encoder))

    def predict(self, model: LoadedModel, inputs: Cells, options: Cells) -> Mapping[str, Any]:
        found, tags = model.outputs(inputs, ["predictions", "targets"]), []
        rows = zip(inputs["words"], found["predictions"], found["targets"], strict=True)
        for words, ids, marks in rows:
            tags.append([model.labels[index] for index in ids[marks != IGNORED]])
            if len(tags[-1]) < len(words):
                start = " ".join(words)[:40]
                raise InputError(f"{start!r}... is too long to tag whole", hint="split it up")
        return {"tags": tags}

    def _encoded(self, rows: Sequence[Cells], encoder: Encoder) -> Iterator[Encoded]:
        numbers = {label: number for number, label in enumerate(encoder.labels)}
        sentences = encoder.words([row["words"] for row in rows])
        for row, (tokens, starts) in zip(rows, sentences, strict=True):
            # With no tags to score, any id marks where a word starts.
            tags = (
                [numbers[tag] for tag in row["tags"]] if "tags" in row else [0] * len(row["words"])
            )
            yield {"tokens": tokens, TAG_IDS: np.array([*tags, IGNORED])[starts]}
