"""The `cpu` and `cuda` backends. Only `traits` can be imported without PyTorch."""
