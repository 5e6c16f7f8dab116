# @package _global_
steps:
  # With data.mix, `each` makes data.NAME and tokens.NAME of every source, and these two join them.
  data:      {op: data.huggingface, base: "${data}", each: {key: mix, without: [weight], join: data.mix}}
  tokenizer: {op: tokenizer.train, in: {data: data}, base: "${tokenizer}"}
  tokens:    {op: tokenizer.encode, in: {data: data, tokenizer: tokenizer}, each: {input: data, join: data.mix}}
  model:     {op: model.build, in: {tokenizer: tokenizer}, base: "${model}"}
  train:     {op: train.fit, in: {model: model, data: tokens}, base: "${train}", backend: null}
  bench:     {op: bench.evaluate, in: {model: train, data: tokens}, base: "${bench}", backend: null}

data: {mix: null}  # a mapping from a name to any keys of `data`, and a `weight`
train: {mix: "${data.mix}"}

with_source:
  steps:  # The source has its own tokenizer.
    tokenizer: null
    model:  {in: {tokenizer: null}}
    tokens: {in: {tokenizer: model}}
  context: ${oc.select:model.context}  # The batch size was chosen for this, and not for thousands.

with_labels:
  steps:  # The data's task gives the model its head.
    model: {in: {data: data}}
