op: train.optimizer.adagrad
lr: 0.01
lr_decay: 0.0
eps: 1e-10
weight_decay: 0.0
groups: {}
