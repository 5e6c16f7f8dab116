op: train.optimizer.lamb
lr: 1e-3
beta1: 0.9
beta2: 0.999
eps: 1e-6
weight_decay: 0.0
exclude: null
groups: {}
