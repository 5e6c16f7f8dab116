# @package _global_
# A language model's pipeline, ending with a sample of its text.
defaults:
  - language_model

steps:
  sample: {op: model.generate, in: {model: train}, base: "${generate}"}

generate:
  prompts: [""]
  samples: 1
  max_tokens: 60
  temperature: 0.8
  top_k: null
  top_p: null
  checkpoint: ${bench.checkpoint}

with_labels:
  steps: {sample: null}
