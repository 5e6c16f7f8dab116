# @package _global_
# A pretrained language model's perplexity on all of data.path.
defaults:
  - override /pipeline: evaluate
  - override /model: hub/distilgpt2

steps:
  model: {in: {data: null}}  # It needs no head, so one import serves any data.

data:
  validation_fraction: 1
