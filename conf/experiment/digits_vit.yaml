# @package _global_
# experiment=digits with a small vision transformer.
defaults:
  - override /pipeline: image_classifier
  - override /data: digits
  - override /model: vit

model:
  channels: ${data.channels}
  image_size: ${data.size}
  layers: 2
  label_smoothing: 0.1

optimizer:
  lr: 3e-3
  weight_decay: 0.05

train:
  steps: 800
  batch_size: 64
