# SmolLM2-135M: https://huggingface.co/HuggingFaceTB/SmolLM2-135M/blob/main/config.json
defaults: [llama, _self_]

layers: 30
heads: 9
kv_heads: 3
width: 576
hidden: 1536
context: 8192
vocab: 49152
rope_base: 100000
std: 1 / sqrt($width)
