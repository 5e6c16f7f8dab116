# @package _global_
# The llama experiment, with two of four experts at work on each token.
defaults:
  - override /pipeline: sampled_language_model
  - override /model: mixtral

model:
  layers: 2
  kv_heads: 2

optimizer:
  lr: 3e-3

train:
  steps: 400
