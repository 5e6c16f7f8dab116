"""All that Plait takes from the parts of PyTorch that are private or experimental."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# `torch.nn.grad` has no transposed convolution.
convolution_backward = torch.ops.aten.convolution_backward
# Those that Plait defines with `torch.library`.
own_operators = torch.ops.plait


def trace_flat(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """The calls that `function` makes to PyTorch, as one graph. Nothing is computed."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        trace = make_fx(function, tracing_mode="fake", pre_dispatch=True)
        return trace(*(tensor.detach() for tensor in tensors))
