# Histories of a self-exciting process, simulated by graph.run.
rows: 1000
validation_fraction: 0.1
batch_size: 250
seed: 0

spec:
  mu: 0.5
  alpha: 0.8
  beta: 1.6
  horizon: 50
  max_events: 2000
  graph:
    events:
      op: hawkes.simulate
      in: {mu: $mu, alpha: $alpha, beta: $beta}
      config: {horizon: $horizon, batch: $batch, max_events: $max_events}
  outputs:
    times: events.times
    times_mask: events.mask
