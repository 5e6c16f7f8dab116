"""Regression on texts."""

from plait.pipelines.data.task import TEXT_OR_PAIR, Task, task
from plait.pipelines.tasks.classify import linear_head

_SCORING = """
inputs: {target: {shape: [batch]}}
graph:
  value: {op: shape.select, in: head, config: {dim: -1, index: 0}}
  error: {op: train.loss.mse, in: [value, target], config: {reduction: none}}
  objective: {op: objective.mean, in: error}
outputs: {logits: head, value: value, loss: objective}
"""


@task("regress")
class Regress(Task):
    """A text or a pair has a number, and the loss is the squared error."""

    answers = {"target": Task.NUMBER}
    text_columns, columns = (1, 2), TEXT_OR_PAIR
    head = linear_head(1, _SCORING)
    metrics = ("rmse", "pearson", "spearman")
    predicts = {"value": float}
