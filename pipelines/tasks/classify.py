"""Classification of texts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.pipelines.data.task import TEXT_OR_PAIR, Cells, Head, LoadedModel, Task, task

_SHARED = """
std: 0.02
inputs: {mask: {dtype: bool, shape: [batch, time]}}
graph: {aligned: {op: masking.left_align, in: [tokens, mask]}}
"""
_ON_AN_ENCODER = """
head_dropout: $dropout
feeds: {tokens: aligned.ids, mask: aligned.mask}
graph:
  head_drop: {op: math.dropout, in: pooled, config: {p: $head_dropout}}
  head: {op: projection.linear, in: head_drop, config: {out_features: SIZE, init: {std: $std}}}
"""
_ON_A_DECODER = """
feeds: {tokens: aligned.ids}
graph:
  pooled: {op: pooling.sequence, in: [hidden, aligned.mask], config: {mode: last}}
  head:
    op: projection.linear
    in: pooled
    config: {out_features: SIZE, bias: false, init: {std: $std}}
"""
_SCORING = """
inputs: {label: {dtype: int64, shape: [batch]}}
graph: {objective: {op: objective.classification, in: [head, label]}}
outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
"""


def linear_head(size: int | str, scoring: str) -> Head:
    """The node `head`, which gives each row `size` numbers, and then the YAML that scores them."""
    layers = {"pooled": _ON_AN_ENCODER, "hidden": _ON_A_DECODER}
    return {on: (_SHARED, text.replace("SIZE", str(size)), scoring) for on, text in layers.items()}


@task("classify")
class Classify(Task):
    """A text or a pair has one class, told from the pooled output or a decoder's last token."""

    answers = {"label": Task.CLASS}
    text_columns, columns = (1, 2), TEXT_OR_PAIR
    head = linear_head("$classes", _SCORING)
    metrics = ("f1",)
    predicts = {"label": str, "probability": float, "probabilities": dict[str, float]}

    def predict(self, model: LoadedModel, inputs: Cells, options: Cells) -> Mapping[str, Any]:
        logits = np.array(model.outputs(inputs, ["logits"])["logits"], np.float64)
        odds = np.exp(logits - logits.max(1, keepdims=True))
        probabilities = odds / odds.sum(1, keepdims=True)
        # A head may have more classes than the data named.
        names = [*model.labels, *map(str, range(len(model.labels), logits.shape[1]))]
        return {
            "label": [names[index] for index in logits.argmax(1)],
            "probability": probabilities.max(1),
            "probabilities": [dict(zip(names, row, strict=True)) for row in probabilities.tolist()],
        }
