# @package _global_
# Train only a LoRA, and score the model before and after.
defaults:
  - fine_tune

steps:
  before: {op: bench.evaluate, in: {model: "${start}", data: "${examples}"}, base: "${bench}", config: {checkpoint: last, milestones: []}}
  lora:   {op: model.lora, in: {model: "${start}"}, base: "${lora}"}
  train:  {in: {model: lora}}

lora: {targets: null, rank: 8, alpha: null, dropout: 0.0, also_train: null}

from_scratch: null  # A LoRA on random weights would learn nothing.
