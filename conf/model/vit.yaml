# A vision transformer: patches and a class token through pre-norm blocks. It is small by default.
#   ViT-B/16  channels=3 image_size=224 patch=16 layers=12 heads=12 width=768 classes=1000
channels: 3
image_size: 32
classes: null  # The data's.
white: 255     # The value of a full pixel.
pixel_mean: [0.5]  # As shares of `white`: one for all channels, or one for each.
pixel_std: [0.5]
patch: 4
layers: 3
heads: 4
width: 64
hidden: 4 * $width
qkv_bias: true
dropout: 0.0
embedding_dropout: 0.0
attention_dropout: 0.0
eps: 1e-6
label_smoothing: 0.0

# Slots: model.attention.op=my.attention swaps one part.
attention: {op: attention.sdpa, config: {dropout: $attention_dropout or null}}
activation: {op: activation.gelu, config: {}}
norm: {op: math.layernorm, config: {eps: $eps}}

inputs:
  image: {shape: [batch, $channels, $image_size, $image_size]}
  label: {dtype: int64, shape: [batch]}

definitions:
  self_attention:
    graph:
      qkv: {op: projection.fused_qkv, in: x, config: {d_q: $width, bias: $qkv_bias}}
      q: {op: shape.view_as_heads, in: qkv.q, config: {num_heads: $heads}}
      k: {op: shape.view_as_heads, in: qkv.k, config: {num_heads: $heads}}
      v: {op: shape.view_as_heads, in: qkv.v, config: {num_heads: $heads}}
      mix: {slot: attention, in: [q, k, v]}
      merge: {op: shape.merge_heads, in: mix}
      out: {op: projection.linear, in: merge, config: {out_features: $width}}
      drop: {op: math.dropout, in: out, config: {p: $dropout}}
  feed_forward:
    graph:
      up: {op: projection.linear, in: x, config: {out_features: $hidden}}
      act: {slot: activation, in: up}
      down: {op: projection.linear, in: act, config: {out_features: $width}}
      drop: {op: math.dropout, in: down, config: {p: $dropout}}
  block:
    graph:
      attn_norm: {slot: norm, in: x}
      attn: {op: self_attention, in: attn_norm}
      attended: {op: math.add, in: [x, attn]}
      mlp_norm: {slot: norm, in: attended}
      mlp: {op: feed_forward, in: mlp_norm}
      sum: {op: math.add, in: [attended, mlp]}

graph:
  centred: {op: image.normalize, in: image, config: {mean: $pixel_mean, std: $pixel_std, white: $white}}
  patches: {op: embedding.patches, in: centred, config: {patch_size: $patch, d_model: $width}}
  class_token: {op: embedding.prepend, in: patches}
  positions: {op: positional.learned, in: class_token, config: {context: ($image_size // $patch) * ($image_size // $patch) + 1}}
  drop: {op: math.dropout, in: positions, config: {p: $embedding_dropout}}
  layers: {op: control.repeat, in: drop, config: {count: $layers, body: block}}
  first: {op: pooling.sequence, in: layers, config: {mode: first}}
  norm: {slot: norm, in: first}
  head: {op: projection.linear, in: norm, config: {out_features: $classes}}
  objective: {op: objective.classification, in: [head, label], config: {label_smoothing: $label_smoothing}}

body_outputs: {pooled: norm}  # What a task's head may read.

outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
