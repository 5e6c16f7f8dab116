"""Products in bfloat16 on a CPU that has no instructions for it.

There PyTorch has a good kernel only for `x @ w.T`. The products of a backward pass take a plain
loop, which is some thirty times slower than widening both factors.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_ELEMENTS = 2**18
"""Of a matrix for which widening is worth a Python call."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _is_slow(weight.numel(), weight) and torch.is_grad_enabled():
        return _WidenedBackward.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`b` may be a whole output head, so it is widened a quarter at a time."""
    if not _is_slow(max(a.numel(), b.numel(), len(a) * b.shape[1]), a):
        return a @ b
    total = a.new_zeros((len(a), b.shape[1]), dtype=torch.float32)
    for left, right in zip(a.chunk(4, 1), b.chunk(4), strict=True):
        total.addmm_(left.float(), right.float())
    return total.to(a.dtype)


class _WidenedBackward(torch.autograd.Function):
    """It retains what `F.linear` does, in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        d_x = None if weight is None else product(rows, weight).reshape(*dy.shape[:-1], -1)
        d_weight = None if x is None else product(rows.T, x.reshape(len(rows), -1))
        return d_x, d_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _is_slow(elements: int, like: Tensor) -> bool:
    is_large_bf16 = like.dtype == torch.bfloat16 and elements >= _LEAST_ELEMENTS
    return is_large_bf16 and like.is_cpu and not _has_bf16()


@cache
def _has_bf16() -> bool:
    """Whether oneDNN takes such products: with AVX-512, or with ARM's extension."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bw") or features.get("bf16"))
