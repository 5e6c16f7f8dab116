"""Activations: elementwise, with the input's shape."""

from __future__ import annotations

import math
from typing import Literal

from plait.ops import Value, op
from plait.ops import tensor as T


@op(
    "activation.gelu",
    formula="x * Phi(x), or with approximate=tanh, x/2 * (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3)))",
    refs=["arXiv:1606.08415"],
    example=["normal(3, 4)", "normal(3, 4), approximate='tanh'"],
)
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """Weights its input by the normal distribution function."""
    if approximate == "tanh":
        return 0.5 * x * (1 + T.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + T.erf(x * math.sqrt(0.5)))
