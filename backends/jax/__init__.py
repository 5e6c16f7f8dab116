"""The `xla` backend. Only `traits` can be imported without JAX."""
