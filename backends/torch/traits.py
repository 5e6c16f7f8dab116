"""What PyTorch can do, and when each of its kernels applies. `kernels` implements them."""

from __future__ import annotations

import math
import runpy
from dataclasses import replace
from pathlib import Path
from typing import cast

from plait.backends.torch import costs
from plait.backends.traits import (
    HEAD_KERNEL,
    Kernel,
    Traits,
    attention_flops,
    one_float_type,
    require_module,
)
from plait.errors import InputError
from plait.ops.catalogue import optimizers
from plait.ops.catalogue.convolution import per_axis
from plait.ops.graph import Call, Node, nodes
from plait.ops.primitives.declaration import keeps_other_factor, keeps_output, per_input, per_output
from plait.ops.primitives.linear import product_flops
from plait.ops.types import is_float, itemsize
from plait.ops.update import Update

_MOST_HALF_TERMS = 9
"""A running sum of up to this many terms is within a rounding or two, even in bfloat16."""


def _attention_guard(call: Call) -> str | None:
    q, k, v = (call.tensors[name] for name in "qkv")
    mask = call.tensors.get("mask")
    grouped = call.op in ("attention.gqa", "attention.sliding_window")
    if not (q.shape[0] == k.shape[0] == v.shape[0] and (grouped or q.shape[1] == k.shape[1])):
        return "the batch or head axes broadcast"
    if mask is not None and (mask.ndim < 2 or mask.dtype not in ("bool", q.dtype)):
        return "the mask is neither boolean nor of the queries' type, or has under two axes"
    return one_float_type(call)


def _flash_guard(call: Call) -> str | None:
    q, k, v = (call.tensors[name] for name in "qkv")
    plain = "mask" not in call.tensors and not call.config["dropout"] and q.shape[3] == v.shape[3]
    if not plain or q.dtype == "float64" or (call.config["causal"] and q.shape[2] != k.shape[2]):
        return "PyTorch might store a score or a mask entry for every query and key"
    return _attention_guard(call)


def _window_guard(call: Call) -> str | None:
    q, k, v = (call.tensors[name] for name in "qkv")
    mask = call.tensors.get("mask")
    if q.shape[2:] != k.shape[2:] or q.shape[3] != v.shape[3]:
        return "queries, keys and values differ in length or depth"
    if q.dtype == "float64" or any(node.random for node in nodes(call.body)):
        return "PyTorch might store every score"
    if mask is not None and (mask.dtype != "bool" or mask.shape[-2:-1] != (1,)):
        return "the mask is not a boolean one of keys alone"
    return _attention_guard(call)


def _flex_guard(call: Call) -> str | None:
    depth = call.tensors["q"].shape[3]
    if "mask" in call.tensors or not ("segments" in call.tensors or "window" in call.config):
        return "FlexAttention is for segments and windows, with no other mask"
    if not isinstance(depth, int) or depth < 16:
        return "FlexAttention needs a depth of at least 16"
    return _window_guard(call)


def _learns_from_the_batch(call: Call) -> str | None:
    # In evaluation, the parameters belong to an inner call that takes the running statistics.
    return one_float_type(call) if "weight" in call.tensors else "it is not affine, or not training"


def _pooling_guard(call: Call) -> str | None:
    kernel = per_axis(call.config["kernel_size"], 2, "kernel_size")
    stride = per_axis(call.config["stride"] or call.config["kernel_size"], 2, "stride")
    overlap = math.prod(math.ceil(size / step) for size, step in zip(kernel, stride, strict=True))
    if overlap > _MOST_HALF_TERMS and itemsize(call.tensors["x"].dtype) == 2:
        return f"it would add up the gradients of {overlap} windows in half precision"
    return one_float_type(call)


def _class_ids(call: Call) -> str | None:
    if not is_float(call.tensors["logits"].dtype) or call.tensors["target"].dtype != "int64":
        return "the targets are not int64 class ids"
    return None


_AFFINE = ("affine", "init")
_WINDOW = ("kernel_size", "stride", "padding", "ceil_mode")

_KERNELS = (
    Kernel("activation.gelu", ("x",), ("approximate",), keeps_layout=True),
    Kernel("activation.relu", ("x",), retains=keeps_output, keeps_layout=True),
    Kernel("activation.swish", ("x",), keeps_layout=True),
    Kernel("math.softmax", ("x",), ("dim",), retains=keeps_output),
    Kernel("math.log_softmax", ("x",), ("dim",), retains=keeps_output),
    Kernel(
        "math.layernorm",
        ("x", "weight", "bias"),
        ("eps",),
        settled=("affine", "bias", "init"),
        retains=costs.layernorm_retains,
    ),
    Kernel(
        "projection.linear",
        ("x", "weight", "bias"),
        settled=("out_features", "in_features", "bias", "init"),
        matmul_flops=product_flops,
        elementwise=lambda node: per_output(node) if len(node.inputs) == 3 else 0,
        retains=keeps_other_factor,
    ),
    Kernel(
        "math.groupnorm",
        ("x", "weight", "bias"),
        ("groups", "eps"),
        settled=_AFFINE,
        retains=costs.groupnorm_retains,
    ),
    Kernel(
        "math.batchnorm",
        ("x", "weight", "bias"),
        ("eps",),
        settled=(*_AFFINE, "momentum"),
        guard=_learns_from_the_batch,
        retains=costs.batchnorm_retains,
    ),
    Kernel(
        "pooling.max_pool2d",
        ("x",),
        (*_WINDOW, "dilation"),
        guard=_pooling_guard,
        retains=costs.max_pool_retains,
    ),
    Kernel("pooling.avg_pool2d", ("x",), (*_WINDOW, "count_include_pad"), guard=_pooling_guard),
    Kernel(
        "train.loss.cross_entropy",
        ("logits", "target"),
        ("reduction", "ignore_index", "label_smoothing"),
        guard=_class_ids,
        elementwise=per_input,
        retains=costs.cross_entropy_retains,
        scratch=costs.cross_entropy_scratch,
        forward_scratch=costs.cross_entropy_forward_scratch,
    ),
)


def _kernels_costed_for(device: str) -> tuple[Kernel, ...]:
    """Those for which PyTorch has another algorithm on each device."""
    scores, scaling = costs.Attention(device), costs.RmsNorm(device)
    attention = Kernel(
        "attention.sdpa",
        ("q", "k", "v", "mask"),
        ("causal", "dropout", "scale", "random"),
        guard=_attention_guard,
        matmul_flops=attention_flops,
        backward_flops=scores.backward_flops,
        elementwise=scores.elementwise,
        retains=scores.retains,
        scratch=scores.scratch,
        keeps_layout=True,
    )
    rmsnorm = Kernel(
        "math.rmsnorm",
        ("x", "weight"),
        ("eps",),
        settled=_AFFINE,
        retains=scaling.retains,
        scratch=scaling.scratch,
    )
    flash = replace(attention, name="attention.flash", settled=("block_size",), guard=_flash_guard)
    chunks = costs.Head(device)
    head = replace(
        HEAD_KERNEL,
        retains=chunks.retains,
        retains_gradients=lambda node: node.attributes.get("summed", False),
        forward_scratch=chunks.forward_scratch,
        scratch=chunks.scratch,
    )
    return attention, replace(attention, name="attention.gqa"), flash, rmsnorm, head


_SLIDING_WINDOW = Kernel(
    "attention.sliding_window",
    ("q", "k", "v", "mask", "segments"),
    ("window", "causal", "scale"),
    settled=("block_size", "dropout"),
    guard=_window_guard,
    matmul_flops=costs.window_flops,
    backward_flops=costs.window_backward_flops,
    elementwise=costs.window_scores,
    retains=costs.window_retains,
    scratch=costs.window_scratch,
    forward_scratch=lambda node, needed: costs.window_scratch(node, needed) // 2,
    keeps_layout=True,
)


def _flex_kernels() -> tuple[Kernel, ...]:
    """How many blocks segments let it skip depends on the data, so none is counted as skipped."""
    window = replace(
        _SLIDING_WINDOW,
        fixed={"flex": True},
        guard=_flex_guard,
        backward_flops=lambda node, needed: (
            5 * cast(Kernel, node.operation).matmul_flops(node) // 2
        ),
        retains=costs.flex_retains,
        scratch=lambda node, needed: 0,
        forward_scratch=lambda node, needed: 0,
    )
    packed = replace(
        window,
        config=("causal", "scale"),
        matmul_flops=attention_flops,
        elementwise=costs.Attention("cuda").elementwise,
    )
    return window, replace(packed, name="attention.sdpa"), replace(packed, name="attention.gqa")


def _reads_on_the_host(node: Node) -> bool:
    if node.operation.name == "grouped_matmul":
        return not costs.has_grouped_kernel(node.inputs[0].dtype, *node.inputs[1].shape[1:])
    return node.operation.name == "while"


def _has_fused_adam(update: Update) -> bool:
    # The fused kernel takes its gradient scale in float32 only.
    return all(
        rule.op in (optimizers.adam, optimizers.adamw)
        and update.measured.parameters[name].value.dtype == "float32"
        for name, rule in update.rules.items()
    )


_SIGNED_OR_BYTES_ONLY = (
    "add", "subtract", "negative", "absolute", "sign", "floor_divide", "maximum", "minimum", "less",
    "less_equal", "shift_left", "shift_right", "max", "min", "take_along", "scatter_add", "put",
)  # fmt: skip


def torch_traits(
    name: str, *, tf32: bool = False, flex_attention: bool = False, cuda_graph: bool = False
) -> Traits:
    """`name` is PyTorch's own for the device."""
    preferred = _flex_kernels() if flex_attention else ()
    on_host = Traits(
        name=name,
        device="cpu",
        library="torch",
        version=2,
        require=_require_torch,
        backend_class="plait.backends.torch.backend:TorchBackend",
        process_group_class="plait.backends.torch.distributed:TorchProcessGroup",
        host_memory=True,
        runs_modules=True,
        compile_break_even=2e8,  # docs/tuning.md has where both of these come from.
        kernels=(*preferred, *_KERNELS, *_kernels_costed_for(name), _SLIDING_WINDOW),
        missing_for=dict.fromkeys(("uint16", "uint32", "uint64"), _SIGNED_OR_BYTES_ONLY),
        eager_only=_reads_on_the_host,
        update_batch=2**15,
        updates_in_place=_has_fused_adam,
    )
    if name != "cuda":
        return on_host
    return replace(
        on_host,
        device="gpu",
        require=_require_cuda,
        host_memory=False,
        probe_capacity=_gpu_capacity,
        limit_memory=_limit_gpu_memory,
        nccl=True,
        tf32=tf32,
        captures=cuda_graph,
        update_batch=2**25,
        compile_break_even=2e10,
        compiler_modules=("triton",),
    )


def _require_torch() -> Path:
    return require_module("torch", "PyTorch is not installed", "pip install torch")


def _require_cuda() -> None:
    """Only a CUDA build is imported, to ask it for its GPUs."""
    build = runpy.run_path(str(_require_torch() / "version.py"))
    if not (build["cuda"] or build["hip"]):
        raise InputError(
            f"this PyTorch ({build['__version__']}) was built without CUDA",
            place="backend",
            hint="install a CUDA build (see pytorch.org/get-started), or use backend=cpu",
        )
    import torch

    if not torch.cuda.is_available():
        raise InputError(
            "PyTorch finds no CUDA GPU",
            place="backend",
            hint="check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend=cpu",
        )


def _gpu_capacity() -> int:
    import torch

    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def _limit_gpu_memory(share: float) -> None:
    import torch

    torch.cuda.set_per_process_memory_fraction(share)
