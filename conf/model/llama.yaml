# A Llama-style decoder: rotary positions, RMS norms, grouped queries and a gated feed-forward.
# With `window` it is Mistral, with `qkv_bias` Qwen2, and with `qk_norm` Qwen3.
layers: 4
heads: 4
kv_heads: $heads
width: 128
head_size: $width // $heads
hidden: 3 * $width
context: 64
vocab: null  # The tokenizer's size.
window: null  # How far back attention reaches, if not all the way.
rope_base: 10000
rope_scaling: null  # {factor}, or Llama 3's {factor, low, high, context}.
qkv_bias: false
out_bias: false
mlp_bias: false
qk_norm: false  # Whether each head's queries and keys are normalised.
dropout: 0.0  # Of the attention weights.
eps: 1e-5
std: 0.02
tied: true

# Slots: model.attention.op=my.attention swaps one part.
attention:
  op: "'attention.sliding_window' if $window else 'attention.gqa'"
  config: {causal: true, window: $window, dropout: $dropout or null}
rope: {op: positional.rope, config: {base: $rope_base, scaling: $rope_scaling, layout: half}}
activation: {op: activation.swish, config: {}}
norm: {op: math.rmsnorm, config: {eps: $eps}}

inputs:
  tokens: {dtype: int64, shape: [batch, time]}
  targets: {dtype: int64, shape: [batch, time]}

definitions:
  self_attention:
    graph:
      q: {op: projection.linear, in: x, config: {out_features: $heads * $head_size, bias: $qkv_bias, init: {std: $std}}}
      k: {op: projection.linear, in: x, config: {out_features: $kv_heads * $head_size, bias: $qkv_bias, init: {std: $std}}}
      v: {op: projection.linear, in: x, config: {out_features: $kv_heads * $head_size, bias: $qkv_bias, init: {std: $std}}}
      q_heads: {op: shape.view_as_heads, in: q, config: {num_heads: $heads}}
      k_heads: {op: shape.view_as_heads, in: k, config: {num_heads: $kv_heads}}
      v_heads: {op: shape.view_as_heads, in: v, config: {num_heads: $kv_heads}}
      q_norm: {slot: norm, in: q_heads, when: $qk_norm}
      k_norm: {slot: norm, in: k_heads, when: $qk_norm}
      q_turned: {slot: rope, in: q_norm}
      k_turned: {slot: rope, in: k_norm}
      mix: {slot: attention, in: [q_turned, k_turned, v_heads]}
      merge: {op: shape.merge_heads, in: mix}
      out: {op: projection.linear, in: merge, config: {out_features: $width, bias: $out_bias, init: {std: $std}}}
  feed_forward:
    graph:
      gate: {op: projection.linear, in: x, config: {out_features: $hidden, bias: $mlp_bias, init: {std: $std}}}
      up: {op: projection.linear, in: x, config: {out_features: $hidden, bias: $mlp_bias, init: {std: $std}}}
      act: {slot: activation, in: gate}
      gated: {op: math.mul, in: [act, up]}
      down: {op: projection.linear, in: gated, config: {out_features: $width, bias: $mlp_bias, init: {std: $std}}}
  block:
    graph:
      attn_norm: {slot: norm, in: x}
      attn: {op: self_attention, in: attn_norm}
      attended: {op: math.add, in: [x, attn]}
      mlp_norm: {slot: norm, in: attended}
      mlp: {op: feed_forward, in: mlp_norm}
      sum: {op: math.add, in: [attended, mlp]}

graph:
  embed: {op: embedding.token, in: tokens, config: {vocab_size: $vocab, d_model: $width, init_std: $std}}
  layers: {op: control.repeat, in: embed, config: {count: $layers, body: block}}
  norm: {slot: norm, in: layers}
  head: {op: projection.linear, in: norm, config: {out_features: $vocab, bias: false, init: {std: $std}}}
  objective: {op: objective.language_model, in: [head, targets]}

tie:
  head.weight: "'embed.weight' if $tied else null"

body_outputs: {hidden: norm, logits: head}  # What a task's head may read.

outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
