"""Classification of texts that may each have several labels, or none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.pipelines.data.task import TEXT_OR_PAIR, Cells, LoadedModel, Task, task
from plait.pipelines.tasks.classify import linear_head

_SCORING = """
inputs: {label_flags: {dtype: bool, shape: [batch, $classes]}}
graph: {objective: {op: objective.multi_label, in: [head, label_flags]}}
outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
"""


@task("multi_label")
class MultiLabel(Task):
    """Each label is a yes or no of its own, and is predicted if it is more likely than not."""

    answers = {"labels": Task.LABELS}
    text_columns, columns = (1, 2), TEXT_OR_PAIR
    head = linear_head("$classes", _SCORING)
    metrics = ("label_f1",)
    predicts = {"labels": list[str], "probabilities": dict[str, float]}

    def predict(self, model: LoadedModel, inputs: Cells, options: Cells) -> Mapping[str, Any]:
        logits = np.array(model.outputs(inputs, ["logits"])["logits"], np.float64)
        probabilities = np.exp(-np.logaddexp(0, -logits)).tolist()
        return {
            "labels": [[model.labels[i] for i in np.flatnonzero(row > 0)] for row in logits],
            "probabilities": [dict(zip(model.labels, row, strict=True)) for row in probabilities],
        }
