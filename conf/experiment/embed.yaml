# @package _global_
# Fine-tunes sentence embeddings on the pairs data.text=[A,B]: by their similarity data.target if
# that is set, and otherwise against the other rows of the batch.
defaults:
  - override /pipeline: fine_tune
  - override /model: hub/minilm

data:
  path: null  # required
  task: embed

optimizer:
  lr: 2e-5

train:
  steps: 150
  batch_size: 32
  schedule: {kind: linear, default_warmup: 15, final: 0}
  eval_every: 0

bench:
  batch_size: 32  # The loss compares the rows of a batch, so this is part of what it means.
