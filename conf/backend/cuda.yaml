name: cuda
device: null
