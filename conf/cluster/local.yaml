# A private Ray on loopback, unless `address` or RAY_ADDRESS names a cluster.
address: null
cpus: null
retries: 5
