"""What JAX can do. XLA fuses expansions by itself, so its only kernels are to save memory."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from plait.backends.traits import (
    HEAD_KERNEL,
    Kernel,
    Traits,
    attention_flops,
    require_module,
)
from plait.ops.graph import Call, Node
from plait.ops.primitives.declaration import intermediate
from plait.ops.sizes import Shape, Size, larger
from plait.ops.types import is_float, itemsize, promote
from plait.ops.value import Value

_PLUGINS = {"gpu": ("jax_plugins", "jax[cuda13]"), "tpu": ("libtpu", "jax[tpu]")}
_NO_DOUBLES = dict.fromkeys(
    ("float64", "complex128"), "use train.precision=fp32, or backend.device=cpu"
)
_PROCESS_GROUP = "plait.backends.jax.distributed:JaxProcessGroup"


def query_blocks(q: Shape, keys: Size) -> tuple[Size, Size]:
    """How many blocks attention divides its queries into, and their length."""
    return _divided(q[2], larger(128, 2**22 // larger(q[0] * q[1] * keys, 1)))


def head_chunks(rows: Size, classes: Size) -> tuple[Size, Size]:
    """How many chunks the fused head divides its rows into, and their length."""
    return _divided(larger(rows, 1), larger(1024, 2**24 // larger(classes, 1)))


def _divided(length: Size, most: Size) -> tuple[Size, Size]:
    count = larger((length + most - 1) // most, 1)
    return count, (length + count - 1) // count


def _attention_guard(call: Call) -> str | None:
    q, k, v = (call.tensors[name] for name in "qkv")
    grouped = call.op == "attention.gqa"
    if not (q.shape[0] == k.shape[0] == v.shape[0] and (grouped or q.shape[1] == k.shape[1])):
        return "the batch or head axes broadcast"
    if not (is_float(q.dtype) and q.dtype == k.dtype == v.dtype):
        return "the inputs are not all of one float type"
    return None


def _block_of_scores(node: Node, needed: Sequence[bool]) -> Size:
    """With the weights and the gradient of either."""
    q, k = node.inputs[:2]
    scores = q.shape[0] * q.shape[1] * query_blocks(q.shape, k.shape[2])[1] * k.shape[2]
    return 3 * scores * itemsize(promote(q.dtype, "float32"))


def _chunk_of_logits(node: Node, needed: Sequence[bool]) -> Size:
    """With their gradient."""
    x, weight, target = node.inputs[:3]
    logits = head_chunks(target.type.size, weight.shape[0])[1] * weight.shape[0]
    return 2 * logits * itemsize(promote(x.dtype, "float32"))


def _head_retains(node: Node, needed: Sequence[bool]) -> Sequence[Value]:
    if not node.attributes.get("summed"):
        return node.inputs
    return [intermediate(x.dtype, *x.shape) for x in compress(node.inputs, needed)]


_ATTENTION = Kernel(
    "attention.sdpa",
    ("q", "k", "v", "mask", "segments"),
    ("causal", "dropout", "scale", "random"),
    guard=_attention_guard,
    matmul_flops=attention_flops,
    backward_flops=lambda node, needed: 5 * attention_flops(node) // 2,
    forward_scratch=_block_of_scores,
    scratch=_block_of_scores,
)
_HEAD = replace(
    HEAD_KERNEL,
    retains=_head_retains,
    retains_gradients=lambda node: node.attributes.get("summed", False),
    forward_scratch=_chunk_of_logits,
    scratch=lambda node, needed: (
        0 if node.attributes.get("summed") else _chunk_of_logits(node, needed)
    ),
)
_KERNELS = (_ATTENTION, replace(_ATTENTION, name="attention.gqa"), _HEAD)


def jax_traits(device: str) -> Traits:
    return Traits(
        name="xla",
        device=device,
        library="jax",
        version=3,
        require=partial(_require, device),
        before_import=partial(_leave_accelerators_alone, device),
        backend_class="plait.backends.jax.backend:open_jax",
        process_group_class=None if device == "tpu" else _PROCESS_GROUP,
        host_memory=device == "cpu",
        limit_memory=_limit_gpu_memory if device == "gpu" else None,
        compiler_shards=True,
        always_compiled=True,
        kernels=_KERNELS,
        missing_dtypes=_NO_DOUBLES if device == "tpu" else {},
        updates_in_place=lambda update: not update.search,
    )


def _require(device: str) -> None:
    require_module("jax", "JAX is not installed", "pip install 'plait[xla]'")
    if device in _PLUGINS:
        module, extra = _PLUGINS[device]
        way_out = f"pip install '{extra}', or set backend.device=cpu"
        require_module(module, f"JAX has no {device} support here", way_out)


def _leave_accelerators_alone(device: str) -> None:
    """JAX claims every accelerator that it sees. A program that imported it keeps its own say."""
    if device == "cpu" and "jax" not in sys.modules:
        import jax

        jax.config.update("jax_platforms", "cpu")


def _limit_gpu_memory(share: float) -> None:
    """JAX takes this much at once, and gives it as the device's capacity."""
    os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # It refuses both names at once.
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(share)
