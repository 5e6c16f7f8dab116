"""Every primitive, in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plait.backends.interpreter import Frame, Lowerings, Routine, framed
from plait.backends.torch.costs import has_grouped_kernel
from plait.backends.torch.internals import convolution_backward


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def _source(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @framed
    def lowering(frame: Frame, *, dtype: str = "int64", **attributes: Any) -> Tensor:
        return make(*attributes.values(), dtype=torch_dtype(dtype), device=frame.device)

    return lowering


def _table(value: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Made on a GPU directly, it would wait for all the work that is queued there.
    return torch.tensor(value, dtype=dtype).to(device, non_blocking=True)


def _cast(x: Tensor, *, dtype: str) -> Tensor:
    keeps_both_parts = dtype == "bool" or "complex" in dtype
    return (x.real if x.is_complex() and not keeps_both_parts else x).to(torch_dtype(dtype))


def _slice(x: Tensor, *, dim: int, start: int, size: int, step: int) -> Tensor:
    if step == 1:
        return x.narrow(dim, start, size)
    return x[(slice(None),) * dim + (slice(start, start + size * step, step),)]


def _take(x: Tensor, index: Tensor, *, dim: int) -> Tensor:
    if dim == 0 and x.ndim == 2 and x.is_floating_point():
        return F.embedding(index, x)
    rows = x.index_select(dim, index.reshape(-1))
    return rows.reshape((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))


def _put(x: Tensor, index: Tensor, rows: Tensor, *, dim: int, donate: bool = False) -> Tensor:
    return x.index_copy_(dim, index, rows) if donate else x.index_copy(dim, index, rows)


def _prod(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    for dim in reversed(dims):
        x = x.prod(dim)
    return x


def _grouped_matmul(x: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    if has_grouped_kernel(str(x.dtype).removeprefix("torch."), *weights.shape[1:]) and len(x):
        ids = torch.arange(len(weights), device=x.device)
        ends = torch.searchsorted(groups.contiguous(), ids, right=True, out_int32=True)
        y = F.grouped_mm(x.contiguous(), weights.contiguous().mT, offs=ends)
        if y.requires_grad:  # The kernel refuses a gradient that is a broadcast.
            y.register_hook(Tensor.contiguous)
        return y
    if x.device.type == "meta":  # There are no groups to read, and only the shape matters.
        return F.linear(x, weights[0])
    rows = x.split(torch.bincount(groups, minlength=len(weights)).tolist())
    return torch.cat([F.linear(*pair) for pair in zip(rows, weights.unbind(), strict=True)])


class _HalfConvolution(torch.autograd.Function):
    """A convolution in half precision on the CPU, with its backward pass in float32.

    On processors for which oneDNN has no such kernel, PyTorch adds up the weight's gradient one
    row of the batch at a time, in half precision.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return torch.convolution(x, weight, None, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wide = (tensor.float() for tensor in (gradient, *ctx.saved_tensors))
        wanted = [*ctx.needs_input_grad[:2], False]
        found = convolution_backward(*wide, None, *ctx.geometry, wanted)
        return tuple(
            part.to(gradient.dtype) if needed else None
            for part, needed in zip(found, wanted, strict=True)
        )


def _conv(x: Tensor, weight: Tensor, *, output_padding: Sequence[int] = (), **given: Any) -> Tensor:
    transposed, extra = bool(output_padding), output_padding or [0] * (x.ndim - 2)
    window = given["stride"], given["padding"], given["dilation"]
    geometry: tuple[Any, ...] = (*window, transposed, extra, given["groups"])
    if x.is_cpu and x.dtype in (torch.bfloat16, torch.float16):
        return _HalfConvolution.apply(x, weight, geometry)
    return torch.convolution(x, weight, None, *geometry)


@framed
def _scan(
    frame: Frame,
    *inputs: Tensor,
    body: Routine,
    carried: int,
    scanned: int,
    length: int,
    recompute: bool,
) -> Sequence[Tensor]:
    carry, captured = inputs[:carried], inputs[carried + scanned :]
    # Indexing each step instead would make the backward pass quadratic in the length.
    xs = [x.unbind() for x in inputs[carried : carried + scanned]]
    steps = []
    for i in range(length):
        arguments = (*carry, *[x[i] for x in xs], *captured)
        if recompute and torch.is_grad_enabled():
            results = checkpoint(body, frame, *arguments, use_reentrant=False)
        else:
            results = body(frame, *arguments)
        carry = results[:carried]
        steps.append(results[carried:])
    if steps:
        return (*carry, *[torch.stack(y) for y in zip(*steps, strict=True)])
    empty = [
        torch.empty((0, *frame.shape(y)), dtype=torch_dtype(y.dtype), device=frame.device)
        for y in body.results[carried:]
    ]
    return (*carry, *empty)


@framed
@torch.no_grad()
def _while(frame: Frame, *inputs: Tensor, body: Routine, carried: int) -> Sequence[Tensor]:
    carry = tuple(x.detach() for x in inputs[:carried])
    while carry[0]:
        carry = body(frame, *carry, *inputs[carried:])
    return carry


_SAME_NAME = (
    "negative", "absolute", "sign", "floor", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos",
    "tanh", "sigmoid", "erf", "add", "subtract", "multiply", "divide", "floor_divide", "maximum",
    "minimum", "atan2", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "where",
    "real", "imag", "complex", "matmul", "argmax", "cumsum", "reshape",
)  # fmt: skip

PRIMITIVES: Lowerings = {name: getattr(torch, name) for name in _SAME_NAME} | {
    "scalar": _source(lambda value, **options: torch.full((), value, **options)),
    "table": _source(_table),
    "iota": _source(torch.arange),
    "uniform": _source(torch.rand),
    "normal": _source(torch.randn),
    "cast": _cast,
    "stop_gradient": torch.detach,
    "round_even": torch.round,
    "power": torch.pow,
    "equal": torch.eq,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "permute": lambda x, *, order: x.permute(order),
    "broadcast": lambda x, *, shape: x.expand(shape),
    "slice": _slice,
    "concat": lambda *parts, dim: torch.cat(parts, dim),
    "split": lambda x, *, dim, sizes: x.split_with_sizes(sizes, dim),
    "take": _take,
    "take_along": lambda x, index, *, dim: x.gather(dim, index),
    "scatter_add": lambda x, index, updates, *, dim: x.scatter_add(dim, index, updates),
    "put": _put,
    "sum": lambda x, *, dims: x.sum(dims),
    "prod": _prod,
    "max": lambda x, *, dims: x.amax(dims),
    "min": lambda x, *, dims: x.amin(dims),
    "argsort": lambda x, *, dim: x.argsort(dim=dim, stable=True),
    "grouped_matmul": _grouped_matmul,
    "conv": _conv,
    "conv_transpose": _conv,
    "solve": lambda a, b: torch.linalg.solve_ex(a, b).result,
    "fft": torch.fft.fft,
    "scan": _scan,
    "while": _while,
}
