# Merged over a decoder that is given labelled data: it classifies from the last real token.
inputs:
  targets: null
  mask: {dtype: bool, shape: [batch, time]}
  label: {dtype: int64, shape: [batch]}

graph:
  aligned: {op: masking.left_align, in: [tokens, mask]}
  embed: {in: aligned.ids}
  pooled: {op: pooling.sequence, in: [norm, aligned.mask], config: {mode: last}}
  head: {in: pooled, config: {out_features: $classes}}
  objective: {op: objective.classification, in: [head, label]}

tie:
  head.weight: null
