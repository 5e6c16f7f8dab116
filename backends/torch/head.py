"""The output head and its cross-entropy, for one chunk of rows at a time.

Where the losses are only summed, each chunk's gradients are made with its loss, so no logit is
computed twice. Otherwise the backward pass goes through the chunks again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.backends.torch.costs import Head
from plait.backends.torch.internals import own_operators
from plait.backends.torch.linear import product

# x, weight, bias, low and low_weight, with rows flattened. The last three may be absent.
Operands = Sequence[Tensor | None]


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    low_weight: Tensor | None,
    *,
    ignore_index: int,
    label_smoothing: float,
    predicts: bool,
    summed: bool = False,
) -> list[Tensor]:
    rows = target.numel()
    x, low = x.reshape(rows, x.shape[-1]), low if low is None else low.reshape(rows, low.shape[-1])
    settings = ignore_index, label_smoothing, predicts, summed
    found = own_operators.head(x, weight, bias, low, low_weight, target.reshape(rows), *settings)
    return [each.reshape(target.shape) for each in found[: 1 + predicts]]


# As an operator it stays whole in a traced graph, until autograd knows which gradients are wanted.
torch.library.define(
    "plait::head",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? low, Tensor? low_weight, Tensor target,"
    " int ignore_index, float smoothing, bool predicts, bool summed) -> (Tensor, Tensor)",
)


@torch.library.impl("plait::head", "CompositeImplicitAutograd")
def _head(*arguments: Any) -> tuple[Tensor, Tensor]:
    tracked = torch.is_grad_enabled()
    wanted = [tracked and x is not None and x.requires_grad for x in arguments[:5]]
    return _ChunkedHead.apply(*arguments, wanted)


class _ChunkedHead(torch.autograd.Function):
    """It takes the arguments of `plait::head`, and which of the operands want a gradient."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *operands, target, ctx.ignore_index, ctx.smoothing, predicts, ctx.summed, ctx.wanted = (
            arguments
        )
        ctx.run = _opaque_chunks if torch.compiler.is_compiling() else _chunks
        counted = target != ctx.ignore_index
        now = [ctx.summed and wanted for wanted in ctx.wanted]
        losses, predictions, *gradients = ctx.run(
            operands, target, counted, ctx.smoothing, predicts, now
        )
        ctx.save_for_backward(target, *(gradients if ctx.summed else operands))
        ctx.mark_non_differentiable(predictions)
        return torch.where(counted, losses, 0), predictions

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        target, *saved = ctx.saved_tensors
        counted = target != ctx.ignore_index
        if ctx.summed:  # Every counted row has the same upstream gradient.
            first = counted & (counted.cumsum(0) == 1)
            scale = torch.where(first, upstream, 0).sum()
            gradients = (gradient.mul_(scale) for gradient in saved)
        else:
            scales = torch.where(counted, upstream, 0)
            gradients = iter(ctx.run(saved, target, scales, ctx.smoothing, False, ctx.wanted)[2:])
        return *(next(gradients) if wanted else None for wanted in ctx.wanted), *[None] * 6


def _score(
    logits: Tensor, target: Tensor, classes: int, smoothing: float, predicts: bool, derive: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss and prediction, and with `derive` the loss's gradient for the logits."""
    z, wide = logits[:, :classes], _wide(logits)
    predictions = z.argmax(-1) if predicts else torch.zeros_like(target)
    top, index = z.amax(-1, keepdim=True).to(wide), target[:, None]
    shortfall = top - z.gather(1, index)
    if smoothing:
        shortfall = shortfall.lerp(top - z.mean(-1, keepdim=True, dtype=wide), smoothing)
    if torch.compiler.is_compiling():  # These fuse into one kernel, which a scatter would not.
        powers = (z - top).exp()
        total, hit = powers.sum(-1, keepdim=True), torch.arange(classes, device=z.device) == index
        gradient = powers / total - (1 - smoothing) * hit.to(wide) - smoothing / classes
        gradient = F.pad(gradient.to(z.dtype), (0, logits.shape[1] - classes))
        return (shortfall + total.log())[:, 0], predictions, gradient if derive else logits
    p = z.softmax(-1, dtype=wide)
    losses = (shortfall - p.amax(-1, keepdim=True).log())[:, 0]  # The largest is 1 / total.
    if not derive:
        return losses, predictions, logits
    p.scatter_add_(1, index, torch.full_like(top, smoothing - 1))
    if smoothing:
        p -= smoothing / classes
    if (p.dtype, p.shape) == (logits.dtype, logits.shape):
        return losses, predictions, p
    z.copy_(p)
    return losses, predictions, logits


def _chunks(
    operands: Operands,
    target: Tensor,
    scales: Tensor,
    smoothing: float,
    predicts: bool,
    wanted: Sequence[bool],
    score: Callable[..., tuple[Tensor, Tensor, Tensor]] = _score,
) -> list[Tensor]:
    """The losses, the predictions, and the `wanted` gradients of the sum of scales * losses."""
    x, weight, bias, low, low_weight = operands
    assert x is not None and weight is not None
    classes, layout = len(weight), Head(x.device.type)
    padding, size = layout.padding(classes, x.itemsize), layout.chunk_rows(classes)
    losses, predictions = x.new_empty(len(x), dtype=_wide(x)), torch.empty_like(target)
    d_x, d_weight, d_bias, d_low, d_low_weight = gradients = [
        _zeros(operand, summed_over_rows=index not in (0, 3)) if wants else None
        for index, (operand, wants) in enumerate(zip(operands, wanted, strict=True))
    ]
    products = [(x, _padded(weight, padding, x.dtype), d_x, d_weight)]
    if low is not None and low_weight is not None:
        products.append(
            (low.to(x.dtype), _padded(low_weight, padding, x.dtype), d_low, d_low_weight)
        )
    bias = bias if bias is None else _padded(bias, padding, x.dtype)
    target, scales = target.clamp(0, classes - 1), scales.to(x.dtype)[:, None]

    buffer = x.new_empty(min(size, len(x)), classes + padding)
    for start in range(0, len(x), size):
        rows, logits = slice(start, start + size), buffer[: len(x) - start]
        if bias is None:
            torch.mm(x[rows], products[0][1].T, out=logits)
        else:
            torch.addmm(bias, x[rows], products[0][1].T, out=logits)
        for inputs, matrix, _, _ in products[1:]:
            torch.addmm(logits, inputs[rows], matrix.T, out=logits)
        losses[rows], predictions[rows], d_logits = score(
            logits, target[rows], classes, smoothing, predicts, any(wanted)
        )
        # The rows' scales go on the narrow side of each product, which saves a pass over logits.
        for inputs, matrix, d_inputs, d_matrix in products:
            if d_inputs is not None:
                d_inputs[rows] = product(d_logits, matrix) * scales[rows]
            if d_matrix is not None:
                _add_product(d_matrix, d_logits.T, inputs[rows] * scales[rows])
        if d_bias is not None:
            d_bias += d_logits.mul_(scales[rows]).sum(0, dtype=d_bias.dtype)[:classes]
        del d_logits
    pairs = zip(gradients, operands, strict=True)
    return [losses, predictions, *(d.to(of) for d, of in pairs if d is not None and of is not None)]


@torch.library.custom_op("plait::head_chunks", mutates_args=())
def _opaque_chunks(
    operands: Sequence[Tensor | None],
    target: Tensor,
    scales: Tensor,
    smoothing: float,
    predicts: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The compiler gets one chunk's scoring. Given the loop, it could keep every chunk alive."""
    return _chunks(operands, target, scales, smoothing, predicts, wanted, _compiled_score())


@_opaque_chunks.register_fake
def _shapes(operands: Sequence[Tensor], target: Tensor, *rest: Any) -> list[Tensor]:
    gradients = (x.new_empty(x.shape) for x, wants in zip(operands, rest[-1], strict=True) if wants)
    losses = target.new_empty(target.shape, dtype=_wide(operands[0]))
    return [losses, torch.empty_like(target), *gradients]


@cache
def _compiled_score() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    options: dict[str, Any] = {"dynamic": False, "fullgraph": True, "recompile_limit": 256}
    return torch.compile(_score, **options)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _zeros(like: Tensor | None, *, summed_over_rows: bool) -> Tensor:
    assert like is not None
    return like.new_zeros(like.shape, dtype=_wide(like) if summed_over_rows else like.dtype)


def _padded(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """With zero rows at its end. Their logits are never scored, and stay 0 as gradients."""
    if not rows:
        return x.to(dtype)
    padded = x.new_zeros((len(x) + rows, *x.shape[1:]), dtype=dtype)
    padded[: len(x)] = x
    return padded


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        torch.addmm(total, a[: len(total)], b, out=total)
    else:
        total += product(a, b)[: len(total)]
