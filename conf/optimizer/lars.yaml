op: train.optimizer.lars
lr: 0.01
eta: 1e-3
momentum: 0.9
weight_decay: 0.0
eps: 1e-8
exclude: null
groups: {}
