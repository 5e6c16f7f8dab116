# @package _global_
# How often a language model answers data.prompt with data.response.
defaults:
  - override /pipeline: evaluate
  - override /model: hub/distilgpt2

steps:
  tokens: null
  bench: {op: bench.exact_match, base: "${exact_match}"}

examples: data

data:
  path: null  # required
  task: instruct
  validation_fraction: 1

objective: {metric: validation/exact_match}

exact_match:
  split: ${bench.split}
  template: "{prompt}"  # such as "Question: {prompt}\nAnswer:"
  separator: null
  shots: 0
  chat: null
  truncate: false
  max_tokens: 256
  stop: null
  pattern: null         # a regular expression that finds the answer in a reply
  match: first
  ignore: null
  ignore_case: false
  batch_size: ${bench.batch_size}
  checkpoint: ${bench.checkpoint}
  milestones: ${bench.milestones}
  milestones_of: ${bench.milestones_of}
