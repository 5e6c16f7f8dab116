# A Whisper-style transcriber: an encoder of log-mel frames, and a decoder that attends to it.
# The encoder's positions are a learned table here. Whisper fills the same table with fixed waves.
layers: 2
decoder_layers: $layers
heads: 4
width: 64
hidden: 4 * $width
mels: 40
frames: 100
context: 32
vocab: null  # The tokenizer's size.
eps: 1e-5
std: 0.02

# Slots: model.attention.op=my.attention swaps one part.
attention: {op: attention.sdpa, config: {}}
activation: {op: activation.gelu, config: {}}
norm: {op: math.layernorm, config: {eps: $eps}}

inputs:
  features: {shape: [batch, $mels, $frames]}
  tokens: {dtype: int64, shape: [batch, time]}
  targets: {dtype: int64, shape: [batch, time]}

definitions:
  attend:
    inputs: [x, source]
    config: {causal: false}
    graph:
      q: {op: projection.linear, in: x, config: {out_features: $width, init: {std: $std}}}
      k: {op: projection.linear, in: source, config: {out_features: $width, bias: false, init: {std: $std}}}
      v: {op: projection.linear, in: source, config: {out_features: $width, init: {std: $std}}}
      q_heads: {op: shape.view_as_heads, in: q, config: {num_heads: $heads}}
      k_heads: {op: shape.view_as_heads, in: k, config: {num_heads: $heads}}
      v_heads: {op: shape.view_as_heads, in: v, config: {num_heads: $heads}}
      mix: {slot: attention, in: [q_heads, k_heads, v_heads], config: {causal: $causal}}
      merge: {op: shape.merge_heads, in: mix}
      out: {op: projection.linear, in: merge, config: {out_features: $width, init: {std: $std}}}
  feed_forward:
    graph:
      up: {op: projection.linear, in: x, config: {out_features: $hidden, init: {std: $std}}}
      act: {slot: activation, in: up}
      down: {op: projection.linear, in: act, config: {out_features: $width, init: {std: $std}}}
  block:
    graph:
      attn_norm: {slot: norm, in: x}
      attn: {op: attend, in: [attn_norm, attn_norm]}
      attended: {op: math.add, in: [x, attn]}
      mlp_norm: {slot: norm, in: attended}
      mlp: {op: feed_forward, in: mlp_norm}
      sum: {op: math.add, in: [attended, mlp]}
  decoder_block:
    inputs: [x, heard]
    graph:
      attn_norm: {slot: norm, in: x}
      attn: {op: attend, in: [attn_norm, attn_norm], config: {causal: true}}
      attended: {op: math.add, in: [x, attn]}
      cross_norm: {slot: norm, in: attended}
      cross: {op: attend, in: [cross_norm, heard]}
      crossed: {op: math.add, in: [attended, cross]}
      mlp_norm: {slot: norm, in: crossed}
      mlp: {op: feed_forward, in: mlp_norm}
      sum: {op: math.add, in: [crossed, mlp]}
  encoder:
    graph:
      conv1: {op: convolution.conv1d, in: x, config: {out_channels: $width, kernel_size: 3, padding: 1}}
      act1: {slot: activation, in: conv1}
      conv2: {op: convolution.conv1d, in: act1, config: {out_channels: $width, kernel_size: 3, stride: 2, padding: 1}}
      act2: {slot: activation, in: conv2}
      frames: {op: shape.transpose, in: act2}
      positions: {op: positional.learned, in: frames, config: {context: ($frames + 1) // 2, init: {std: $std}}}
      layers: {op: control.repeat, in: positions, config: {count: $layers, body: block}}
      norm: {slot: norm, in: layers}

graph:
  encoder: {op: encoder, in: features}
  embed: {op: embedding.token, in: tokens, config: {vocab_size: $vocab, d_model: $width, init_std: $std}}
  positions: {op: positional.learned, in: embed, config: {context: $context, init: {std: $std}}}
  layers: {op: control.repeat, in: [positions, encoder], config: {count: $decoder_layers, body: decoder_block}}
  norm: {slot: norm, in: layers}
  head: {op: projection.linear, in: norm, config: {out_features: $vocab, bias: false, init: {std: $std}}}
  objective: {op: objective.language_model, in: [head, targets]}

tie:
  head.weight: embed.weight

outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
