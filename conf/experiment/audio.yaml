# @package _global_
# A classifier over log-mel frames, on synthetic whistles or with data.path on your own WAV files.
defaults:
  - override /pipeline: audio_classifier
  - override /data: whistles
  - override /model: audio_cnn

model:
  sample_rate: ${data.sample_rate}

optimizer:
  lr: 3e-3

train:
  steps: 400
  batch_size: 32
  eval_every: 100
