# @package _global_
steps:
  data:  {op: data.audio, base: "${data}"}
  model: {op: model.build, in: {data: data}, base: "${model}"}
  train: {op: train.fit, in: {model: model, data: data}, base: "${train}", backend: null}
  bench: {op: bench.evaluate, in: {model: train, data: data}, base: "${bench}", backend: null}
