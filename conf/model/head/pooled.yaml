# Merged over an encoder that is given labelled data: it classifies the pooled first token.
head_dropout: $dropout

inputs:
  label: {dtype: int64, shape: [batch]}

graph:
  aligned: {op: masking.left_align, in: [tokens, mask]}
  embed: {in: aligned.ids}
  allowed: {in: aligned.mask}
  head_drop: {op: math.dropout, in: pooled, config: {p: $head_dropout}}
  head: {op: projection.linear, in: head_drop, config: {out_features: $classes, init: {std: $std}}}
  objective: {op: objective.classification, in: [head, label]}

outputs:
  hidden: null
  pooled: null
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
  predictions: objective.predictions
  targets: objective.targets
