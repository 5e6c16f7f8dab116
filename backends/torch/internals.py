"""All that Plait takes from the parts of PyTorch that are private or experimental."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
