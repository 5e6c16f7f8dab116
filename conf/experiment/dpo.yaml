# @package _global_
# Preference tuning on data.prompt, data.chosen and data.rejected. pipeline=lora trains a LoRA.
defaults:
  - override /pipeline: fine_tune
  - override /model: hub/smollm2_instruct

steps:
  reference:
    op: dpo.reference
    in: {model: model, data: tokens}
    config: {source: "${dpo.reference}", precision: "${train.precision}"}
    each: {input: data, join: data.mix}
    backend: null
  dpo: {op: model.dpo, in: {model: model}, config: {beta: "${dpo.beta}"}}
  before: null  # A model has no margin over itself.

start: dpo
examples: reference

dpo:
  beta: 0.1
  reference: null  # the model that training starts from, unless another is named here

data:
  path: null  # required
  task: dpo

optimizer:
  lr: 1e-6  # a LoRA needs about 5e-5
  weight_decay: 0

train:
  steps: 100
  batch_size: 4
  schedule: {kind: linear, default_warmup: 10, final: 0}
  eval_every: 25
  eval_examples: 64

bench:
  precision: ${train.precision}  # as the reference's scores have it
