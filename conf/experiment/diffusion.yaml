# @package _global_
# A small denoiser of handwritten digits. Its samples are logged as grid.png.
defaults:
  - override /pipeline: diffusion
  - override /data: digits
  - override /model: denoiser

data:
  label: null

model:
  channels: ${data.channels}
  image_size: ${data.size}
  width: 24

optimizer:
  lr: 4e-3

train:
  steps: 800
  batch_size: 32
