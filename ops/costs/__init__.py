"""What a graph costs, added up from what its primitives and kernels declare."""
