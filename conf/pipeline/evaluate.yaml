# @package _global_
# Score a model that exists already, on data that its own tokenizer encodes. Beside any
# experiment, `pipeline=evaluate` scores all of data.path: see plait/api/only_scoring.py.
steps:
  data:   {op: data.huggingface, base: "${data}", each: {key: mix, without: [weight], join: data.mix}}
  model:  {op: model.build, in: {data: data}, base: "${model}", config: {as_trained: true}}
  tokens: {op: tokenizer.encode, in: {data: data, tokenizer: model}, base: "${encode}", each: {input: data, join: data.mix}}
  bench:  {op: bench.evaluate, in: {model: "${start}", data: "${examples}"}, base: "${bench}", backend: null}

start: model  # the step whose model is scored, or trained
examples: tokens  # the step whose rows the model is given
data: {mix: null}  # as in language_model

# What is null is as the model was trained.
encode: {max_length: null, truncate: null, truncate_side: null, chat: null}
