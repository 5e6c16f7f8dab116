# Byte-level BPE, as in GPT-2, learnt from the training split.
kind: bpe
vocab_size: 1024
sample_bytes: 16_000_000
