# @package _global_
# Fine-tunes a pretrained model to predict the number data.target, from a text or a pair.
defaults:
  - override /pipeline: fine_tune
  - override /model: hub/distilbert

data:
  path: null  # required
  task: regress

optimizer:
  lr: 5e-5

train:
  steps: 150
  batch_size: 16
  schedule: {kind: linear, default_warmup: 15, final: 0}
  eval_every: 0
