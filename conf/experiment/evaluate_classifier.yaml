# @package _global_
# A trained classifier's accuracy and F1 on all of data.path.
defaults:
  - override /pipeline: evaluate
  - override /model: pretrained

data:
  path: null  # required
  text: text
  label: label
  validation_fraction: 1
