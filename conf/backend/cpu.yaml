name: cpu
device: null
