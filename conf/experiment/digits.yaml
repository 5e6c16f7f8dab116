# @package _global_
# A small ResNet on handwritten digits, or with data.path, data.size and data.channels on any images.
defaults:
  - override /pipeline: image_classifier
  - override /data: digits
  - override /model: resnet

model:
  channels: ${data.channels}
  image_size: ${data.size}

optimizer:
  lr: 3e-3
  weight_decay: 0.05

train:
  steps: 400
  batch_size: 64
  eval_every: 100
