# Llama 3 8B: arXiv:2407.21783, table 3, with the 128,256 ids and the context of the first release.
defaults: [llama, _self_]

layers: 32
heads: 32
kv_heads: 8
width: 4096
hidden: 14336
context: 8192
vocab: 128256
rope_base: 500000
tied: false
