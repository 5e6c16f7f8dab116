# @package _global_
# The hidden layer learns by Oja's rule, without labels or gradients. Only the head sees the loss.
defaults:
  - override /pipeline: image_classifier
  - override /data: digits
  - override /model: mlp
  - override /optimizer: hebbian

model:
  channels: ${data.channels}
  image_size: ${data.size}
  standardise: true
  hidden: 12
  bias: false

optimizer:
  rule: oja
  lr: 2e-3  # Nothing makes the units differ, so with much more they all find the same component.
  groups:
    head: {match: head, op: train.optimizer.adam, lr: 0.03}

train:
  steps: 400
  batch_size: 64
  eval_every: 100
