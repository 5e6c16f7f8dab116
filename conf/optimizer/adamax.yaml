op: train.optimizer.adamax
lr: 2e-3
beta1: 0.9
beta2: 0.999
eps: 1e-8
weight_decay: 0.0
groups: {}
