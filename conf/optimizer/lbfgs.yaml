op: train.optimizer.lbfgs
lr: 1.0
history_size: 10
max_iter: 20
line_search: strong_wolfe
groups: {}
