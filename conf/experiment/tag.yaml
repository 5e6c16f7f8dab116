# @package _global_
# Fine-tunes a pretrained model to tag words: from a CoNLL file, or data.words and data.tags.
defaults:
  - override /pipeline: fine_tune
  - override /model: hub/distilbert

data:
  path: null  # required
  task: tag

optimizer:
  lr: 5e-5

train:
  steps: 150
  batch_size: 16
  schedule: {kind: linear, default_warmup: 15, final: 0}
  eval_every: 0
