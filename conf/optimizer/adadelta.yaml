op: train.optimizer.adadelta
lr: 1.0
rho: 0.9
eps: 1e-6
weight_decay: 0.0
groups: {}
