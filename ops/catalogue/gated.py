"""Gated units: activation(gate) * up.

Each takes `gate` and `up` [..., D], or one packed tensor [..., 2D] whose `gate_half` is the gate.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.activation import gelu, relu, selu, swish
from plait.ops.sizes import show

Half = Literal["first", "second"]
_BOTH_FORMS = ("normal(3, 4)", "normal(3, 4), normal(3, 4)")
_VARIANTS = ["arXiv:2002.05202"]


def _gated(
    activation: Callable[[Value], Value], gate: Value, up: Value | None, half: Half
) -> Value:
    if up is None:
        T.expect_axes(gate, "a packed input", "..., 2D")
        width = gate.shape[-1]
        if width % 2 != 0:
            raise InputError(
                f"a packed width of {width} cannot be cut in half", hint="or give gate and up"
            )
        first, second = T.split(gate, (width // 2, width // 2))
        gate, up = (first, second) if half == "first" else (second, first)
    elif gate.shape[-1:] != up.shape[-1:]:
        raise InputError(f"gate {show(gate.shape)} and up {show(up.shape)} differ in width")
    return activation(gate) * up


@op("activation.glu", formula="sigmoid(gate) * up", refs=["arXiv:1612.08083"], example=_BOTH_FORMS)
def glu(gate: Value, up: Value | None = None, *, gate_half: Half = "second") -> Value:
    """Gated linear unit. Given one tensor, it cuts the last axis into gate and up."""
    return _gated(T.sigmoid, gate, up, gate_half)


@op("activation.geglu", formula="gelu(gate) * up", refs=_VARIANTS, example=_BOTH_FORMS)
def geglu(
    gate: Value,
    up: Value | None = None,
    *,
    gate_half: Half = "second",
    approximate: Literal["none", "tanh"] = "none",
) -> Value:
    """A GELU-gated unit. Given one tensor, it cuts the last axis into gate and up."""
    return _gated(lambda x: gelu(x, approximate=approximate), gate, up, gate_half)


@op("activation.reglu", formula="relu(gate) * up", refs=_VARIANTS, example=_BOTH_FORMS)
def reglu(gate: Value, up: Value | None = None, *, gate_half: Half = "second") -> Value:
    """A ReLU-gated unit. Given one tensor, it cuts the last axis into gate and up."""
    return _gated(relu, gate, up, gate_half)


@op("activation.swiglu", formula="silu(gate) * up", refs=_VARIANTS, example=_BOTH_FORMS)
def swiglu(gate: Value, up: Value | None = None, *, gate_half: Half = "first") -> Value:
    """A SiLU-gated unit. Given one tensor, it cuts the last axis into gate and up."""
    return _gated(swish, gate, up, gate_half)


@op("activation.siglu", formula="sigmoid(gate) * up", refs=_VARIANTS, example=_BOTH_FORMS)
def siglu(gate: Value, up: Value | None = None, *, gate_half: Half = "first") -> Value:
    """`activation.glu`, with the gate first in a packed input."""
    return _gated(T.sigmoid, gate, up, gate_half)


@op("activation.seglu", formula="selu(gate) * up", refs=_VARIANTS, example=_BOTH_FORMS)
def seglu(gate: Value, up: Value | None = None, *, gate_half: Half = "first") -> Value:
    """A SELU-gated unit. Given one tensor, it cuts the last axis into gate and up."""
    return _gated(selu, gate, up, gate_half)


@op("activation.linglu", formula="gate * up", refs=_VARIANTS, example=_BOTH_FORMS)
def linglu(gate: Value, up: Value | None = None) -> Value:
    """The bilinear unit. Given one tensor, it cuts the last axis into gate and up."""
    return _gated(lambda x: x, gate, up, "first")
