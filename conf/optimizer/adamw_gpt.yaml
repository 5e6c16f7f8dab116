# AdamW as nanoGPT sets it, with weight decay on matrices only.
defaults:
  - adamw

beta2: 0.99
weight_decay: 0.1
groups:
  vectors: {ndim: [0, 1], weight_decay: 0}
