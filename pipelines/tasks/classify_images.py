"""Classification of image files."""

from plait.pipelines.data.task import task
from plait.pipelines.tasks.classify_arrays import ClassifyArrays

_HEAD = """
label_smoothing: 0.0
inputs: {label: {dtype: int64, shape: [batch]}}
graph:
  head: {op: projection.linear, in: pooled, config: {out_features: $classes}}
  objective:
    op: objective.classification
    in: [head, label]
    config: {label_smoothing: $label_smoothing}
outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
"""


@task("classify_images")
class ClassifyImages(ClassifyArrays):
    """An image has one class, told from the body's pooled output."""

    takes_files = True
    head = {"pooled": _HEAD}
