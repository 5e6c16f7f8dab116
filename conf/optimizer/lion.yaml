op: train.optimizer.lion
lr: 1e-4
beta1: 0.9
beta2: 0.99
weight_decay: 0.0
groups: {}
