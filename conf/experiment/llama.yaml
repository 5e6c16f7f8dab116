# @package _global_
# A small Llama-style decoder, trained offline on Python's help topics.
defaults:
  - override /pipeline: sampled_language_model
  - override /model: llama

model:
  layers: 2
  kv_heads: 2

optimizer:
  lr: 3e-3

train:
  steps: 400
