"""Which composites PyTorch has kernels for, and when they apply. `kernels` implements them."""

from __future__ import annotations

from dataclasses import replace

from plait.backends.traits import Kernel, Traits, attention_flops, one_float_type
from plait.ops.graph import Call, Node
from plait.ops.primitives.declaration import keeps_other_factor, keeps_output, per_input
from plait.ops.sizes import Size
from plait.ops.types import is_float


def _attention_guard(call: Call) -> str | None:
    q, k, v = (call.tensors[name] for name in "qkv")
    mask = call.tensors.get("mask")
    grouped = call.op == "attention.gqa"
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


def _learns_from_the_batch(call: Call) -> str | None:
    # In evaluation, the parameters belong to an inner call that takes the running statistics.
    return one_float_type(call) if "weight" in call.tensors else "it is not affine, or not training"


def _linear_flops(node: Node) -> Size:
    return 2 * node.outputs[0].type.size * node.inputs[0].shape[-1]


def _class_ids(call: Call) -> str | None:
    if not is_float(call.tensors["logits"].dtype) or call.tensors["target"].dtype != "int64":
        return "the targets are not int64 class ids"
    return None


_AFFINE = ("affine", "init")
_WINDOW = ("kernel_size", "stride", "padding", "ceil_mode")
_ATTENTION = Kernel(
    "attention.sdpa",
    ("q", "k", "v", "mask"),
    ("causal", "dropout", "scale", "random"),
    guard=_attention_guard,
    matmul_flops=attention_flops,
)

KERNELS = (
    Kernel("activation.gelu", ("x",), ("approximate",), guard=one_float_type),
    Kernel("math.softmax", ("x",), ("dim",), guard=one_float_type, retains=keeps_output),
    Kernel("math.log_softmax", ("x",), ("dim",), guard=one_float_type, retains=keeps_output),
    Kernel(
        "math.layernorm",
        ("x", "weight", "bias"),
        ("eps",),
        settled=("affine", "bias", "init"),
        guard=one_float_type,
    ),
    Kernel(
        "projection.linear",
        ("x", "weight", "bias"),
        settled=("out_features", "in_features", "bias", "init"),
        guard=one_float_type,
        matmul_flops=_linear_flops,
        retains=keeps_other_factor,
    ),
    _ATTENTION,
    replace(_ATTENTION, name="attention.gqa"),
    replace(_ATTENTION, name="attention.flash", settled=("block_size",), guard=_flash_guard),
    Kernel("activation.relu", ("x",), guard=one_float_type, retains=keeps_output),
    Kernel("activation.swish", ("x",), guard=one_float_type),
    Kernel("math.rmsnorm", ("x", "weight"), ("eps",), _AFFINE, one_float_type),
    Kernel("math.groupnorm", ("x", "weight", "bias"), ("groups", "eps"), _AFFINE, one_float_type),
    Kernel(
        "math.batchnorm",
        ("x", "weight", "bias"),
        ("eps",),
        settled=(*_AFFINE, "momentum"),
        guard=_learns_from_the_batch,
    ),
    Kernel("pooling.max_pool2d", ("x",), (*_WINDOW, "dilation"), guard=one_float_type),
    Kernel("pooling.avg_pool2d", ("x",), (*_WINDOW, "count_include_pad"), guard=one_float_type),
    Kernel(
        "train.loss.cross_entropy",
        ("logits", "target"),
        ("reduction", "ignore_index", "label_smoothing"),
        guard=_class_ids,
        elementwise=per_input,
    ),
)


_SIGNED_OR_BYTES_ONLY = (
    "add", "subtract", "negative", "absolute", "sign", "floor_divide", "maximum", "minimum", "less",
    "less_equal", "shift_left", "shift_right", "max", "min", "take_along", "scatter_add", "put",
)  # fmt: skip


def torch_traits(name: str) -> Traits:
    missing = dict.fromkeys(("uint16", "uint32", "uint64"), _SIGNED_OR_BYTES_ONLY)
    return Traits(name, KERNELS, missing_for=missing, eager_only=("while", "grouped_matmul"))
