# RoBERTa base, with its pooler: https://huggingface.co/FacebookAI/roberta-base/blob/main/config.json
# It is BERT, but numbers its positions from after the id of its pad token.
defaults: [bert, _self_]

layers: 12
heads: 12
width: 768
context: 512
vocab: 50265
segments: 1
eps: 1e-5
padding_id: 1
position_rows: $context + $padding_id + 1
head_dropout: $dropout

graph:
  numbered: {op: positional.after_padding, in: tokens, config: {padding_id: $padding_id}}
  positions: {in: [segmented, numbered], config: {context: $position_rows}}
  first_drop: {op: math.dropout, in: first, when: $pooler, config: {p: $head_dropout}}
  pooler: {in: first_drop}
