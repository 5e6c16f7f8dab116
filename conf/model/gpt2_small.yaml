# GPT-2 small: https://huggingface.co/openai-community/gpt2/blob/main/config.json
defaults: [gpt, _self_]

layers: 12
heads: 12
width: 768
context: 1024
vocab: 50257
bias: true
dropout: 0.1
activation: {config: {approximate: tanh}}
