# The root of every manifest. An experiment overrides any of it, and the command line overrides that.
defaults:
  - _self_
  - backend: cpu
  - cluster: local
  - pipeline: language_model
  - data: python_docs
  - tokenizer: bpe
  - model: gpt
  - optimizer: adamw
  - experiment: quickstart
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

name: ${hydra:runtime.choices.experiment}
seed: 0
cache: true
store: null  # a folder or URL; PLAIT_STORE, or else the folder `store` in PLAIT_HOME
imports: []  # modules or .py files that declare your own ops and steps

tracking:
  uri: null  # MLFLOW_TRACKING_URI, or else the SQLite file in PLAIT_HOME
  experiment: plait
  log_model: true
  checkpoint_gb: 1  # a server also gets the final checkpoint, if that adds no more than this
  register_as: null  # a name in MLflow's model registry

objective: {metric: validation/loss, goal: null, check_data: true}  # what ranks a sweep
search: null

model:
  source: null  # a hub name, a folder or a run, to take the place of the template
  revision: main

# What else changes when model.source takes a template's place. Each pipeline says so for itself.
# Here ${model} is still the template.
with_source:
  steps: {}      # merged into `steps`
  context: null  # the longest window, unless train.context is set

train:
  steps: 600
  epochs: null  # either of these decides the length in place of `steps`
  tokens: null
  batch_size: 12
  micro_batch_size: null  # or auto, for the largest that fits
  memory_gb: null
  check_memory: true
  peak_tflops: null  # for train/mfu, on a device whose rated peak Plait does not know
  context: null
  pack: false     # fill windows with whole rows, such as instructions
  isolate: false  # keep the documents that experiment=pretrain packs from seeing each other
  augment: null   # for images: {min_area, max_ratio, flip}
  clip: 1.0
  precision: fp32
  compile: auto
  workers: 1
  strategy: ddp
  activation_checkpointing: false
  schedule: {kind: cosine, warmup: null, default_warmup: 30, final: 0.1, cooldown: 0.2, steps: null}
  log_every: 10
  norms_every: null  # logs each layer's gradient, weight and activation norms
  profile: null      # how many updates to trace, after the first `profile_after`
  profile_after: 5
  eval_every: 200
  eval_examples: null
  patience: null
  optimizer: ${optimizer}
  checkpoint: ${checkpoint}

checkpoint:
  every: 500
  minutes: 15
  keep: 2
  milestones: ${bench.milestones}
  resume: auto
  metric: loss  # what "best" means

bench:
  split: validation
  metrics: null
  checkpoint: last
  milestones: []  # updates whose checkpoints are scored too, as a curve
  milestones_of: ${oc.select:model.source,null}  # the run that has them, if nothing is trained here
  context: null
  stride: null
  batch_size: null
  precision: fp32
  workers: 1
  strategy: ddp

hydra:
  # To the microsecond, so that launches never share a folder.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  help:
    app_name: plait run
    template: |
      usage: plait run [-m] [--cfg job] [--config-dir DIR] [--from RUN] [OVERRIDES]

      Checks a manifest, runs its steps on Ray, and logs the run to MLflow.

        plait run experiment=char_lm data.path=input.txt optimizer.lr=3e-3

      Choose from each group with GROUP=OPTION; files in ./conf add to these:

      $APP_CONFIG_GROUPS
      `--cfg job` prints every key that can be overridden, and `--hydra-help` lists all flags.
