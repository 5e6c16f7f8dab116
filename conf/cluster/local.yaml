# A private Ray on loopback, unless `address` or RAY_ADDRESS names a cluster.
address: null
cpus: null
max_concurrent: null  # the most steps at once, to leave room for others
retries: 5
