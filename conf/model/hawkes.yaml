# A Hawkes process with one type of event. Its loss is the negative log-likelihood for each event.
horizon: 50  # Each history is observed from 0 until then.
excitation: true  # false leaves a Poisson process.

inputs:
  times: {shape: [batch, events]}
  times_mask: {dtype: bool, shape: [batch, events]}

graph:
  mu: {op: tensor.parameter, config: {init: 1.0, constraint: positive}}
  alpha: {op: tensor.parameter, config: {init: 0.2, constraint: positive}}
  beta: {op: tensor.parameter, config: {init: 0.7, constraint: positive}}
  jump: {op: math.mul, in: [alpha, $excitation]}
  likelihood:
    op: hawkes.log_likelihood
    in: {times: times, mask: times_mask, horizon: $horizon, mu: mu, alpha: jump, beta: beta}
  surprise: {op: math.neg, in: likelihood}
  count: {op: reduce.sum, in: times_mask, config: {dim: -1}}

outputs:
  loss: {sum: surprise, count: count}
  mu: mu
  alpha: jump
  beta: beta
