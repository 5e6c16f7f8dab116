# @package _global_
# Score a model that exists already, on data that its own tokenizer encodes.
steps:
  data:   {op: data.huggingface, base: "${data}"}
  model:  {op: model.build, base: "${model}"}
  tokens: {op: tokenizer.encode, in: {data: data, tokenizer: model}, base: "${encode}"}
  bench:  {op: bench.evaluate, in: {model: model, data: tokens}, base: "${bench}", backend: null}

encode: {max_length: null, truncate: false, truncate_side: right, chat: false}
