name: xla
device: null  # cpu (the default), gpu or tpu.
