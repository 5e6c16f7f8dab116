"""Every primitive, in MLX. Where MLX and PyTorch differ at a tie or a kink, PyTorch decides.

MLX differentiates through integers too, and then fails at an index, so every primitive that turns
floats into integers or booleans stops the gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import mlx.core as mx

from plait.backends.interpreter import Frame, Lowerings, Routine, framed
from plait.backends.mlx import linear

Binary = Callable[[mx.array, mx.array], mx.array]


def mlx_dtype(name: str) -> mx.Dtype:
    return getattr(mx, "bool_" if name == "bool" else name)


def _is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _draw(sample: Callable[..., mx.array]) -> Callable[..., mx.array]:
    @framed
    def lowering(frame: Frame, *, shape: tuple[int, ...], dtype: str) -> mx.array:
        frame.key, key = mx.random.split(frame.key)
        return sample(shape=shape, dtype=mlx_dtype(dtype), key=key)

    return lowering


def _cast(x: mx.array, *, dtype: str) -> mx.array:
    if dtype == "bool":
        return mx.stop_gradient(x) != 0
    if "int" in dtype and _is_float(x):
        x = mx.stop_gradient(x).astype(mx.uint64 if dtype == "uint64" else mx.int64)
    return (x if "complex" in dtype else mx.real(x)).astype(mlx_dtype(dtype))


def _stop_integers(x: mx.array) -> mx.array:
    return x if mx.issubdtype(x.dtype, mx.inexact) else mx.stop_gradient(x)


def _stopped(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return lambda *inputs, **attributes: function(*map(mx.stop_gradient, inputs), **attributes)


_select: Any = mx.custom_function(lambda condition, a, b: mx.where(condition, a, b))


@_select.vjp
def _select_backward(inputs: Sequence[mx.array], cotangent: mx.array, _: mx.array) -> Any:
    """MLX multiplies by the condition, which makes NaN of an infinite gradient not taken."""
    taken = inputs[0]
    return mx.zeros_like(taken), mx.where(taken, cotangent, 0), mx.where(taken, 0, cotangent)


def _where(condition: mx.array, a: mx.array, b: mx.array) -> mx.array:
    return _select(*mx.broadcast_arrays(mx.stop_gradient(condition), a, b))


def _sharing_ties(wins: Binary) -> Binary:
    def lowering(a: mx.array, b: mx.array) -> mx.array:
        picked = _where(wins(a, b) | mx.isnan(a), a, b)
        return _where(a == b, 0.5 * a + 0.5 * b, picked) if _is_float(a) else picked

    return lowering


def _floor_divide(a: mx.array, b: mx.array) -> mx.array:
    # MLX's quotient of integers is rounded towards zero.
    quotient = a // b
    return quotient - ((quotient * b != a) & ((a < 0) != (b < 0)) & (abs(quotient * b) < abs(a)))


def _power(base: mx.array, exponent: mx.array) -> mx.array:
    return mx.power(mx.where((base == 0) & (exponent == 0), 1, base), exponent)


def _atan2(y: mx.array, x: mx.array) -> mx.array:
    origin = (x == 0) & (y == 0)
    x, y = (_where(origin, mx.stop_gradient(part), part) for part in (x, y))
    return mx.arctan2(y, x)


def _shift_left(x: mx.array, bits: mx.array) -> mx.array:
    return mx.where((bits >= 0) & (bits < 8 * x.itemsize), x << bits, 0)


def _shift_right(x: mx.array, bits: mx.array) -> mx.array:
    return mx.where((bits >= 0) & (bits < 8 * x.itemsize), x >> bits, -(x < 0).astype(x.dtype))


def _slice(x: mx.array, *, dim: int, start: int, size: int, step: int) -> mx.array:
    return x[(slice(None),) * dim + (slice(start, start + size * step, step),)]


def _scatter_add(x: mx.array, index: mx.array, updates: mx.array, *, dim: int) -> mx.array:
    grid = [mx.arange(n).reshape(n, *[1] * (x.ndim - i - 1)) for i, n in enumerate(index.shape)]
    grid[dim] = index
    # Metal has no 64-bit atomics. Memory is shared, so those few scatters run on the host.
    with mx.stream(mx.Device(mx.cpu) if x.itemsize == 8 else mx.default_device()):
        return x.at[tuple(grid)].add(updates)


def _put(
    x: mx.array, index: mx.array, rows: mx.array, *, dim: int, donate: bool = False
) -> mx.array:
    """As a gather, which has a gradient and works for every element type on the GPU."""
    size = x.shape[dim]
    source = mx.arange(size)
    source[index] = mx.arange(size, size + index.size)
    return mx.take(mx.concatenate([x, rows], dim), source, dim)


def _grouped_matmul(x: mx.array, weights: mx.array, groups: mx.array) -> mx.array:
    # On the host, MLX gathers products in float32 only.
    wide = x.dtype if mx.default_device() == mx.gpu else mx.float32
    rows, matrices = x[:, None].astype(wide), weights.swapaxes(1, 2).astype(wide)
    y = mx.gather_mm(rows, matrices, rhs_indices=groups.astype(mx.uint32))
    return y.squeeze(1).astype(x.dtype)


def _argmax(x: mx.array, *, dim: int) -> mx.array:
    if not x.size:
        return x.sum(dim).astype(mx.int64)
    first = mx.argmax(x, dim)
    if _is_float(x):  # MLX passes over NaN, where the others take the first one.
        first = mx.where(mx.isnan(x).any(dim), mx.argmax(mx.isnan(x), dim), first)
    return first.astype(mx.int64)


@framed
def _scan(
    frame: Frame,
    *inputs: mx.array,
    body: Routine,
    carried: int,
    scanned: int,
    length: int,
    recompute: bool,
) -> Sequence[mx.array]:
    if not length:
        stacked = body.results[carried:]
        empty = [mx.zeros((0, *frame.shape(y)), mlx_dtype(y.dtype)) for y in stacked]
        return (*inputs[:carried], *empty)

    def step(*arrays: mx.array) -> list[mx.array]:
        key, *arguments = map(_stop_integers, arrays)
        return list(body(replace(frame, key=key), *arguments))

    run = mx.checkpoint(step) if recompute else step
    carry, captured = inputs[:carried], inputs[carried + scanned :]
    # Indexing each step instead would make the backward pass quadratic in the length.
    xs = [mx.split(x, length) for x in inputs[carried : carried + scanned]]
    frame.key, *keys = mx.random.split(frame.key, length + 1)
    steps = []
    for i, key in enumerate(keys):
        results = run(key, *carry, *[x[i].squeeze(0) for x in xs], *captured)
        results = [_stop_integers(result) for result in results]
        carry = tuple(results[:carried])
        steps.append(results[carried:])
    return (*carry, *[mx.stack(list(y)) for y in zip(*steps, strict=True)])


@framed
def _while(frame: Frame, *inputs: mx.array, body: Routine, carried: int) -> Sequence[mx.array]:
    inputs = tuple(map(mx.stop_gradient, inputs))
    carry = inputs[:carried]
    while carry[0].item():
        carry = body(frame, *carry, *inputs[carried:])
        mx.eval(carry)
    return carry


_SAME_NAME = (
    "negative", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf",
    "add", "subtract", "multiply", "divide", "bitwise_and", "bitwise_or", "bitwise_xor",
    "real", "imag", "matmul", "stop_gradient",
)  # fmt: skip

PRIMITIVES: Lowerings = {name: getattr(mx, name) for name in _SAME_NAME} | {
    "scalar": lambda *, value, dtype: mx.array(value, mlx_dtype(dtype)),
    "table": lambda *, value, dtype: mx.array(value, mlx_dtype(dtype)),
    "iota": lambda *, size: mx.arange(size, dtype=mx.int64),
    "uniform": _draw(mx.random.uniform),
    "normal": _draw(mx.random.normal),
    "cast": _cast,
    "absolute": mx.abs,
    "sign": _stopped(lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)),
    "floor": _stopped(mx.floor),
    "round_even": _stopped(mx.round),
    "floor_divide": _floor_divide,
    "power": _power,
    "maximum": _sharing_ties(mx.greater),
    "minimum": _sharing_ties(mx.less),
    "atan2": _atan2,
    "equal": _stopped(mx.equal),
    "less": _stopped(mx.less),
    "less_equal": _stopped(mx.less_equal),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "where": _where,
    "complex": lambda re, im: re + 1j * im,
    "reshape": lambda x, *, shape: x.reshape(shape),
    "permute": lambda x, *, order: x.transpose(order),
    "broadcast": lambda x, *, shape: mx.broadcast_to(x, shape),
    "slice": _slice,
    "concat": lambda *parts, dim: mx.concatenate(list(parts), dim),
    "split": lambda x, *, dim, sizes: mx.split(x, list(accumulate(sizes[:-1])), dim),
    "take": lambda x, index, *, dim: mx.take(x, index, dim),
    "take_along": lambda x, index, *, dim: mx.take_along_axis(x, index, dim),
    "scatter_add": _scatter_add,
    "put": _put,
    "sum": lambda x, *, dims: x.sum(dims),
    "prod": lambda x, *, dims: x.prod(dims),
    "max": lambda x, *, dims: x.max(dims),
    "min": lambda x, *, dims: x.min(dims),
    "argmax": _stopped(_argmax),
    "cumsum": lambda x, *, dim: x.cumsum(dim),
    "argsort": _stopped(lambda x, *, dim: mx.argsort(x, dim).astype(mx.int64)),
    "grouped_matmul": _grouped_matmul,
    "conv": linear.conv,
    "conv_transpose": linear.conv_transpose,
    "solve": linear.solve,
    "fft": mx.fft.fft,
    "scan": _scan,
    "while": _while,
}
