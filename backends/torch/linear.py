"""Matrix products, where PyTorch's own choice of kernel for a CPU is a slow one.

In float32 it calls MKL, which leaves AVX-512 unused on AMD's processors. oneDNN does use it.

In bfloat16, on a CPU that has no instructions for it, only `x @ w.T` has a good kernel. A backward
pass's products take a plain loop, which is some thirty times slower than widening both factors.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.backends.torch.internals import onednn_linear, own_operators

_LEAST_ELEMENTS = 2**18
"""Of a matrix for which widening is worth a Python call."""
_LEAST_MULTIPLICATIONS = 2**23
"""Of a product that repays oneDNN's setting up, which is done anew for each shape."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_onednn(x.numel() * len(weight), weight):
        return own_operators.linear(x, weight, bias)
    if _needs_widening(weight.numel(), weight) and torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def product(a: Tensor, b: Tensor) -> Tensor:
    if _suits_onednn(a.numel() * b.shape[1], a):
        # oneDNN copies its first factor if that is transposed, so the smaller one goes first.
        if not a.is_contiguous() and b.numel() < a.numel():
            return own_operators.onednn_linear(b.T, a, None).T.contiguous()
        return own_operators.onednn_linear(a, b.T, None)
    if not _needs_widening(max(a.numel(), b.numel(), len(a) * b.shape[1]), a):
        return a @ b
    # `b` may be a whole output head, so it is widened a quarter at a time.
    total = a.new_zeros((len(a), b.shape[1]), dtype=torch.float32)
    for left, right in zip(a.chunk(4, 1), b.chunk(4), strict=True):
        total.addmm_(left.float(), right.float())
    return total.to(a.dtype)


_SCHEMA = "(Tensor x, Tensor weight, Tensor? bias) -> Tensor"
# The compiler must not see this call, since it knows oneDNN's only for weights that are constants.
torch.library.define("plait::onednn_linear", _SCHEMA)
torch.library.impl("plait::onednn_linear", "CPU", onednn_linear)
torch.library.register_fake("plait::onednn_linear", F.linear)
# As an operator it keeps its backward pass in a traced graph.
torch.library.define("plait::linear", _SCHEMA)


@torch.library.impl("plait::linear", "CompositeImplicitAutograd")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias)


class _Linear(torch.autograd.Function):
    """It retains what `F.linear` does, and its backward pass is made of `product`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        kernel = own_operators.onednn_linear if x.dtype == torch.float32 else F.linear
        return kernel(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        d_x = None if weight is None else product(rows, weight).reshape(*dy.shape[:-1], -1)
        d_weight = None if x is None else product(rows.T, x.reshape(len(rows), -1))
        return d_x, d_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _suits_onednn(multiplications: int, like: Tensor) -> bool:
    is_large_fp32 = like.dtype == torch.float32 and multiplications >= _LEAST_MULTIPLICATIONS
    return is_large_fp32 and like.is_cpu and _mkl_holds_back()


def _needs_widening(elements: int, like: Tensor) -> bool:
    is_large_bf16 = like.dtype == torch.bfloat16 and elements >= _LEAST_ELEMENTS
    return is_large_bf16 and like.is_cpu and not _has_bf16()


@cache
def _mkl_holds_back() -> bool:
    features = torch.cpu.get_capabilities()
    is_amd = features.get("sse4a")  # No other maker has these instructions.
    return bool(is_amd and features.get("avx512_f")) and torch.backends.mkldnn.is_available()


@cache
def _has_bf16() -> bool:
    """Whether oneDNN takes such products: with AVX-512, or with ARM's extension."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bw") or features.get("bf16"))
