# Whisper tiny: https://huggingface.co/openai/whisper-tiny/blob/main/config.json
defaults: [whisper, _self_]

layers: 4
heads: 6
width: 384
mels: 80
frames: 3000
context: 448
vocab: 51865
