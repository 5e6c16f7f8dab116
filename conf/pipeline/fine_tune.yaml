# @package _global_
# Train a model that exists already. Labelled data gives it a classifier's head.
defaults:
  - evaluate

steps:
  model: {config: {as_trained: false}}
  train: {op: train.fit, in: {model: "${start}", data: "${examples}"}, base: "${train}", backend: null}
  bench: {in: {model: train}}

train: {mix: "${data.mix}"}

from_scratch:
  steps:  # A new model has no tokenizer of its own.
    tokenizer: {op: tokenizer.train, in: {data: data}, base: "${tokenizer}"}
    model:     {in: {tokenizer: tokenizer}}
    tokens:    {in: {tokenizer: tokenizer}}
