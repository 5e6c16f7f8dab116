"""Elementwise arithmetic. Inputs broadcast, and their types promote as in PyTorch."""

from __future__ import annotations

from plait.ops import Value, op


@op("math.add", formula="a + b", refs=["torch.add"])
def add(a: Value, b: Value) -> Value:
    """Sum."""
    return a + b
