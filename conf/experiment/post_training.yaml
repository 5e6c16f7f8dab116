# @package _global_
# From a base model to a judged one: benchmarks, supervised tuning of a LoRA, DPO, and the
# benchmarks again. It teaches sums, until the four paths name your own files.
defaults:
  - override /pipeline: evaluate
  - override /model: hub/distilgpt2

steps:
  model:           {in: {data: null}}
  choices:         {op: data.huggingface, base: "${data}", config: "${choices}"}
  answers:         {op: data.huggingface, base: "${data}", config: "${answers}"}
  before:          {op: bench.multiple_choice, in: {model: model, data: choices}, base: "${multiple_choice}"}
  before_writing:  {op: bench.exact_match, in: {model: model, data: answers}, base: "${exact_match}"}

  data:            {config: "${instructions}"}
  lora:            {op: model.lora, in: {model: model}, base: "${lora}"}
  sft:             {op: train.fit, in: {model: lora, data: tokens}, base: "${train}", config: "${sft}"}

  preferences:     {op: data.huggingface, base: "${data}", config: "${preferences}"}
  pairs:           {op: tokenizer.encode, in: {data: preferences, tokenizer: sft}, base: "${encode}"}
  reference:       {op: dpo.reference, in: {model: sft, data: pairs}, config: {precision: "${train.precision}"}}
  dpo:             {op: model.dpo, in: {model: sft}, base: "${dpo}"}
  train:           {op: train.fit, in: {model: dpo, data: reference}, base: "${train}"}

  bench:           {op: bench.multiple_choice, base: "${multiple_choice}", config: "${after}"}
  writing:         {op: bench.exact_match, in: {model: train, data: answers}, base: "${exact_match}", config: "${after}"}

start: train  # what `bench` scores, and on what
examples: choices

# Each has the keys of `data`. One prompt falls on the same side of the split in all four.
instructions: {path: "builtin:sums", task: instruct}
preferences:  {path: "builtin:sums", task: dpo}
choices:      {path: "builtin:sums", task: multiple_choice}
answers:      {path: "builtin:sums", task: instruct}

lora: {targets: [layers], rank: 8, alpha: null}

# Supervised tuning, where it differs from DPO's `train` and `optimizer`.
sft:
  steps: 60
  batch_size: 8
  eval_every: 0
  optimizer: {lr: 2e-3}
  checkpoint: {milestones: []}

dpo: {beta: 0.1}

optimizer:
  lr: 1e-4
  weight_decay: 0

train:
  steps: 20
  batch_size: 8
  schedule: {kind: linear, default_warmup: 3, final: 0}
  eval_every: 10

multiple_choice: {template: "{prompt}", shots: 0}
exact_match: {template: "{prompt}", shots: 0, max_tokens: 8}
after: {checkpoint: "${bench.checkpoint}", milestones: "${bench.milestones}"}

objective: {metric: validation/accuracy}
