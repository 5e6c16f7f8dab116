"""What MLX lacks, and which composites it has kernels for. `kernels` implements them."""

from __future__ import annotations

import platform
from dataclasses import replace
from functools import partial

from plait.backends.traits import Kernel, Traits, attention_flops, one_float_type, require_module
from plait.errors import InputError
from plait.ops.graph import Call, nodes

# Apple's GPUs have no doubles, and on the host MLX computes some of them in float32.
_MISSING = dict.fromkeys(
    ("float64", "complex128"), "use float32 (train.precision=fp32), or the cpu or xla backend"
)


def _attention_guard(call: Call) -> str | None:
    q, k, v = (call.tensors[name] for name in "qkv")
    if any(node.random for node in nodes(call.body)):
        return "MLX's attention has no dropout"
    if q.shape[0] != k.shape[0] or k.shape[:2] != v.shape[:2] or q.shape[1] == 1 != k.shape[1]:
        return "the batch or head axes broadcast"
    if call.config["causal"] and q.shape[2] != k.shape[2]:
        return "some query might see no key"
    return one_float_type(call)


_ATTENTION = Kernel(
    "attention.sdpa",
    ("q", "k", "v"),
    ("causal", "scale"),
    settled=("dropout",),
    guard=_attention_guard,
    matmul_flops=attention_flops,
)

KERNELS = (
    Kernel("math.layernorm", ("x", "weight", "bias"), ("eps",), settled=("affine", "bias", "init")),
    Kernel("math.rmsnorm", ("x", "weight"), ("eps",), settled=("affine", "init")),
    _ATTENTION,
    replace(_ATTENTION, name="attention.gqa"),
)


def mlx_traits(device: str) -> Traits:
    return Traits(
        name="metal",
        device=device,
        library="mlx",
        version=1,
        require=partial(_require, device),
        backend_class="plait.backends.mlx.backend:MlxBackend",
        host_memory=True,  # Apple's GPUs have no memory of their own.
        recomputes=False,
        profiles=False,
        kernels=KERNELS,
        missing_dtypes=_MISSING,
        eager_only=lambda node: node.operation.name == "while",
    )


def _require(device: str) -> None:
    if device == "gpu" and (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        raise InputError(
            "metal needs a Mac with Apple silicon",
            place="backend",
            hint="to run the same MLX code slowly on this host, set backend.device=cpu",
        )
    require_module("mlx", "MLX is not installed", "pip install 'plait[metal]'")
