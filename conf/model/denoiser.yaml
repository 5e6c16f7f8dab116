# A two-level U-Net that learns to undo noise on images, whose size must be even.
# diffusion.sample turns its `unet` into a generator.
channels: 3
image_size: 32
white: 255  # The value of a full pixel.
width: 32
groups: 4  # Keep it below the width: a norm of each channel alone would erase what `time` adds.

inputs:
  image: {shape: [batch, $channels, $image_size, $image_size]}

definitions:
  conv:
    config: {size: null, stride: 1}
    graph:
      conv: {op: convolution.conv2d, in: x, config: {out_channels: $size, kernel_size: 3, stride: $stride, padding: 1}}
  unit:
    config: {size: null}
    graph:
      norm: {op: math.groupnorm, in: x, config: {groups: $groups}}
      act: {op: activation.silu, in: norm}
      mix: {op: conv, in: act, config: {size: $size}}
  block:
    inputs: [x, time]
    config: {size: null}
    graph:
      first: {op: unit, in: x, config: {size: $size}}
      shift: {op: projection.linear, in: time, config: {out_features: $size}}
      timed: {op: math.add, in: [first, per_pixel]}
      per_pixel: {op: shape.unsqueeze, in: shift, config: {dim: [2, 3]}}
      last: {op: unit, in: timed, config: {size: $size}}
      sum: {op: math.add, in: [x, last]}
  unet:
    inputs: [x, t]
    graph:
      step: {op: math.mul, in: [t, 100]}
      waves: {op: embedding.timestep, in: step, config: {d_model: $width, base: 1000}}
      embed: {op: projection.linear, in: waves, config: {out_features: 2 * $width}}
      time: {op: activation.silu, in: embed}
      stem: {op: conv, in: x, config: {size: $width}}
      fine: {op: block, in: [stem, time], config: {size: $width}}
      down: {op: conv, in: fine, config: {size: 2 * $width, stride: 2}}
      coarse: {op: block, in: [down, time], config: {size: 2 * $width}}
      narrow: {op: conv, in: coarse, config: {size: $width}}
      up: {op: shape.upsample, in: narrow}
      joined: {op: math.add, in: [fine, up]}
      refined: {op: block, in: [joined, time], config: {size: $width}}
      velocity: {op: unit, in: refined, config: {size: $channels}}

graph:
  centred: {op: math.axpy, in: [image, -1], config: {alpha: 2 / $white}}
  noised: {op: diffusion.noise, in: centred}
  unet: {op: unet, in: [noised.x, noised.t]}
  error: {op: train.loss.mse, in: [unet, noised.velocity], config: {reduction: none}}
  loss: {op: objective.mean, in: error}
  # The loss of a denoiser that always answers 0.
  blind_error: {op: math.mul, in: [noised.velocity, noised.velocity]}
  baseline_loss: {op: objective.mean, in: blind_error}

outputs:
  loss: loss
  baseline_loss: baseline_loss
