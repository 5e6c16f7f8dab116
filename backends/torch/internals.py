"""All that Plait takes from the parts of PyTorch that are private or experimental."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# `torch.nn.grad` has no transposed convolution.
convolution_backward = torch.ops.aten.convolution_backward
# It copies a list of tensors in a few launches.
copy_each = torch.ops.aten._foreach_copy_
# Those that Plait defines with `torch.library`.
own_operators = torch.ops.plait
LEFT_TO_DYNAMO: dict[Any, Callable[..., Any]] = {}
"""Operators that hold a place while a graph is traced, with the function that then takes it."""


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with no gradient. The public way to oneDNN copies all three, and the result."""
    if not weight.T.is_contiguous():  # With other strides it takes a plain loop.
        weight = weight.contiguous()
    bias = bias if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_being_traced() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def trace_flat(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """The calls that `function` makes to PyTorch, as one graph. Nothing is computed."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        trace = make_fx(function, tracing_mode="fake", pre_dispatch=True)
        flat = trace(*(tensor.detach() for tensor in tensors))
    for node in flat.graph.nodes:
        node.target = LEFT_TO_DYNAMO.get(node.target, node.target)
    flat.recompile()
    return flat


def use_threads(count: int) -> None:
    """Compute as if the process had been started with `OMP_NUM_THREADS=count`.

    `torch.set_num_threads` also turns off MKL's dynamic mode for good. Each small product inside
    the attention kernel is then set up for all threads, which doubles that kernel's time.
    """
    if count == torch.get_num_threads():
        return
    try:
        library = _library()
        library.mkl_serv_set_num_threads(count)
        library.MKL_Set_Num_Threads_Local(0)  # This thread follows the process again.
        library.omp_set_num_threads(library.MKL_Get_Max_Threads())
    except (OSError, AttributeError):  # A build without MKL, or for another system.
        torch.set_num_threads(count)


def set_tensor(owner: torch.nn.Module, key: str, tensor: Tensor) -> None:
    """`setattr` takes only an `nn.Parameter` for a parameter, and is many times slower."""
    held: Any = owner._parameters if key in owner._parameters else owner._buffers
    held[key] = tensor


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether it is in `state_dict`, whose hooks may have renamed it."""
    path, _, key = buffer.rpartition(".")
    return key not in module.get_submodule(path)._non_persistent_buffers_set


def start_idle_team(size: int) -> None:
    """Give the calling thread that many of OpenMP's, which do nothing."""
    with suppress(OSError, AttributeError):  # A build with another runtime.
        _library().GOMP_parallel(ctypes.CDLL(None).getpid, None, size, 0)


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
