# @package _global_
# Runs harness.tasks of lm-evaluation-harness on a model. It needs the extra `harness`.
defaults:
  - override /pipeline: evaluate
  - override /model: hub/distilgpt2

steps:
  data: null
  tokens: null
  model: {in: {data: null}}
  bench: {op: bench.harness, base: "${harness}"}

examples: null

harness:
  tasks: null    # required: names such as [piqa, lambada_openai], or the paths of task files
  include: null  # a folder of your own task files
  shots: null
  limit: null
  chat: null
  system: null
  own_settings: true
  confirm_run_unsafe_code: false
  precision: ${bench.precision}
  checkpoint: ${bench.checkpoint}
  milestones: ${bench.milestones}
  milestones_of: ${bench.milestones_of}
