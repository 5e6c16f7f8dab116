# A residual network for images, small by default. These settings give the ImageNet models:
#   ResNet-18  channels=3 image_size=224 width=64 depths=[2,2,2,2] stem=7 classes=1000
#   ResNet-50  the same, with depths=[3,4,6,3] block=bottleneck
channels: 3
image_size: 32
classes: null  # The data's.
white: 255     # The value of a full pixel.
pixel_mean: [0.5]  # As shares of `white`: one for all channels, or one for each.
pixel_std: [0.5]
width: 16
depths: [1, 1, 1, 0]  # Blocks in each of four stages, each twice as wide as the last; 0 for none.
block: basic
stem: 3  # The first kernel. A larger one than 3 comes with a stride and pooling.
label_smoothing: 0.0

# Slots: model.norm.op=math.instancenorm swaps one part.
activation: {op: activation.relu, config: {}}
norm: {op: math.batchnorm, config: {}}

inputs:
  image: {shape: [batch, $channels, $image_size, $image_size]}
  label: {dtype: int64, shape: [batch]}

definitions:
  unit:
    config: {size: null, kernel: 3, stride: 1, activate: true}
    graph:
      conv:
        op: convolution.conv2d
        in: x
        config: {out_channels: $size, kernel_size: $kernel, stride: $stride, padding: $kernel // 2, bias: false}
      norm: {slot: norm, in: conv}
      act: {slot: activation, in: norm, when: $activate}
  basic:
    config: {size: null, stride: 1, project: false}
    graph:
      first: {op: unit, in: x, config: {size: $size, stride: $stride}}
      last: {op: unit, in: first, config: {size: $size, activate: false}}
      skip: {op: unit, in: x, when: $project, config: {size: $size, kernel: 1, stride: $stride, activate: false}}
      sum: {op: math.add, in: [skip, last]}
      act: {slot: activation, in: sum}
  bottleneck:
    config: {size: null, stride: 1, project: false}
    graph:
      first: {op: unit, in: x, config: {size: $size, kernel: 1}}
      middle: {op: unit, in: first, config: {size: $size, stride: $stride}}
      last: {op: unit, in: middle, config: {size: 4 * $size, kernel: 1, activate: false}}
      skip: {op: unit, in: x, when: $project, config: {size: 4 * $size, kernel: 1, stride: $stride, activate: false}}
      sum: {op: math.add, in: [skip, last]}
      act: {slot: activation, in: sum}
  stage:
    config: {size: null, stride: 2, depth: null}
    graph:
      entry: {op: $block, in: x, config: {size: $size, stride: $stride, project: $stride > 1 or $block == 'bottleneck'}}
      rest: {op: control.repeat, in: entry, config: {count: $depth - 1, body: {op: $block, config: {size: $size}}}}

graph:
  centred: {op: image.normalize, in: image, config: {mean: $pixel_mean, std: $pixel_std, white: $white}}
  stem: {op: unit, in: centred, config: {size: $width, kernel: $stem, stride: 2 if $stem > 3 else 1}}
  pool: {op: pooling.max_pool2d, in: stem, when: $stem > 3, config: {kernel_size: 3, stride: 2, padding: 1}}
  stage1: {op: stage, in: pool, when: "$depths[0]", config: {size: $width, depth: "$depths[0]", stride: 1}}
  stage2: {op: stage, in: stage1, when: "$depths[1]", config: {size: 2 * $width, depth: "$depths[1]"}}
  stage3: {op: stage, in: stage2, when: "$depths[2]", config: {size: 4 * $width, depth: "$depths[2]"}}
  stage4: {op: stage, in: stage3, when: "$depths[3]", config: {size: 8 * $width, depth: "$depths[3]"}}
  features: {op: reduce.mean, in: stage4, config: {dim: [2, 3]}}
  head: {op: projection.linear, in: features, config: {out_features: $classes}}
  objective: {op: objective.classification, in: [head, label], config: {label_smoothing: $label_smoothing}}

body_outputs: {pooled: features}  # What a task's head may read.

outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
