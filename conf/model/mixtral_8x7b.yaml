# Mixtral 8x7B: arXiv:2401.04088, table 1.
defaults: [mixtral, _self_]

layers: 32
heads: 32
kv_heads: 8
width: 4096
hidden: 14336
experts: 8
active_experts: 2
context: 32768
vocab: 32000
rope_base: 1000000
tied: false
