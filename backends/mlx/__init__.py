"""The `metal` backend. Only `traits` can be imported without MLX."""
