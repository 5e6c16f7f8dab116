# @package _global_
# Fine-tunes a pretrained model on a folder that has a folder of images for each class.
defaults:
  - override /pipeline: fine_tune
  - override /data: digits
  - override /model: hub/vit

# Images take the place of tokens, in pipeline=evaluate and pipeline=lora too.
steps:
  preprocessing: {op: image.preprocessing, config: {source: "${model.source}", revision: "${model.revision}"}}
  data: {op: data.images, in: {preprocessing: preprocessing}}
  tokens: null
examples: data

data:
  path: null  # required
  task: classify_images
  # The model decides these. For another size, set model.image_size.
  size: ${oc.select:model.image_size,null}
  channels: ${oc.select:model.channels,null}

optimizer:
  lr: 5e-5

train:
  steps: 150
  batch_size: 16
  augment: {min_area: 0.5, max_ratio: 1.333, flip: true}
  schedule: {kind: linear, default_warmup: 15, final: 0}
  eval_every: 0
