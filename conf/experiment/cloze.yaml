# @package _global_
# Whether a language model goes on from data.prompt with data.response, and its perplexity there.
defaults:
  - override /pipeline: evaluate
  - override /model: hub/distilgpt2

steps:
  tokens: null
  bench: {op: bench.cloze, base: "${cloze}"}

examples: data

data:
  path: null  # required
  task: instruct
  validation_fraction: 1

objective: {metric: validation/accuracy}

cloze:
  split: ${bench.split}
  template: "{prompt}"  # such as "Question: {prompt}\nAnswer:"
  separator: null
  shots: 0
  chat: null
  truncate: false
  precision: ${bench.precision}
  checkpoint: ${bench.checkpoint}
  milestones: ${bench.milestones}
  milestones_of: ${bench.milestones_of}
