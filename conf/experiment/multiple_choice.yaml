# @package _global_
# A language model's accuracy on data.prompt, data.choices and data.label.
defaults:
  - override /pipeline: evaluate
  - override /model: hub/distilgpt2

steps:
  tokens: null
  bench: {op: bench.multiple_choice, base: "${multiple_choice}"}

examples: data

data:
  path: null  # required
  task: multiple_choice
  validation_fraction: 1

objective: {metric: validation/accuracy}

multiple_choice:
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
