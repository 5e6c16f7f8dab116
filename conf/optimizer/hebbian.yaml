op: train.optimizer.hebbian
rule: hebb
lr: 1e-3
decay: 0.0
max_norm: null
tau: 100.0
groups: {}
