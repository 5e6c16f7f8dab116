# BERT base, with its pooler: https://huggingface.co/google-bert/bert-base-uncased/blob/main/config.json
defaults: [bert, _self_]

layers: 12
heads: 12
width: 768
context: 512
vocab: 30522
