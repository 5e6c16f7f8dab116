name: metal
device: null  # gpu (the default), or cpu to run the same code on any host.
