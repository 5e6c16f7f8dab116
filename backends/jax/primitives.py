"""Every primitive, in JAX. Where JAX and PyTorch differ at a tie or a kink, PyTorch decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from plait.backends.interpreter import Frame, Lowerings, Routine, framed
from plait.backends.jax.grouped import grouped_matmul

# Otherwise GPUs multiply float32 as TF32, and TPUs as bfloat16.
_EXACT = lax.Precision.HIGHEST
_HALF = (jnp.bfloat16, jnp.float16)


def next_key(frame: Frame) -> Array:
    # Threefry is a cipher, so consecutive keys give unrelated streams. Splitting the key
    # instead would double what XLA has to compile for each draw.
    frame.key = frame.key + jnp.array([1, 0], "uint32")
    return jax.random.wrap_key_data(frame.key, impl="threefry2x32")


def _draw(sample: Callable[..., Array]) -> Callable[..., Array]:
    @framed
    def lowering(frame: Frame, *, shape: tuple[int, ...], dtype: str) -> Array:
        return sample(next_key(frame), shape, dtype)

    return lowering


def _cast(x: Array, *, dtype: str) -> Array:
    if jnp.iscomplexobj(x) and "complex" not in dtype:
        x = x != 0 if dtype == "bool" else x.real
    if "int" in dtype and "64" not in dtype and jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype("int64")  # XLA would saturate instead of wrapping.
    return x.astype(dtype)


def wide(x: Array) -> Array:
    return x.astype("float32") if x.dtype in _HALF else x


def _broadcast(x: Array, *, shape: tuple[int, ...]) -> Array:
    """By way of float32, since its gradient is a sum, which XLA keeps in the tensor's own type."""
    return x if x.shape == tuple(shape) else jnp.broadcast_to(wide(x), shape).astype(x.dtype)


def _broadcasting(function: Callable[..., Array]) -> Callable[..., Array]:
    def lowering(*inputs: Array) -> Array:
        shape = jnp.broadcast_shapes(*(x.shape for x in inputs))
        return function(*(_broadcast(x, shape=shape) if x.dtype in _HALF else x for x in inputs))

    return lowering


def _sharing_ties(wins: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """By selection: JAX's own multiplies by a mask, which makes NaN of an infinite gradient."""

    def lowering(a: Array, b: Array) -> Array:
        picked = jnp.where(wins(a, b) | jnp.isnan(a), a, b)
        exact = jnp.issubdtype(a.dtype, jnp.integer)
        return picked if exact else jnp.where(a == b, 0.5 * a + 0.5 * b, picked)

    return lowering


def _power(base: Array, exponent: Array) -> Array:
    return jnp.where((base == 0) & (exponent == 0), 1, base) ** exponent


def _atan2(y: Array, x: Array) -> Array:
    origin = (x == 0) & (y == 0)
    x, y = (jnp.where(origin, lax.stop_gradient(part), part) for part in (x, y))
    return jnp.arctan2(y, x)


def _sliceable(x: Array, dim: int) -> Array:
    """Where each device has one element of an axis, XLA takes a slice of it for the whole array.

    That is, in whatever else reads the array on every device. The barrier leaves no other reader.
    """
    return lax.optimization_barrier(x) if 1 < x.shape[dim] <= jax.device_count() else x


def _slice(x: Array, *, dim: int, start: int, size: int, step: int) -> Array:
    x = _sliceable(x, dim)
    return lax.slice_in_dim(x, start, start + max((size - 1) * step + 1, 0), step, dim)


def _along(index: Array, dim: int) -> tuple[Array, ...]:
    grid = jnp.indices(index.shape, sparse=True)
    return (*grid[:dim], index, *grid[dim + 1 :])


def _put(x: Array, index: Array, rows: Array, *, dim: int, donate: bool = False) -> Array:
    return x.at[(slice(None),) * dim + (index,)].set(rows, unique_indices=True)


def _conv(
    x: Array,
    weight: Array,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Array:
    margins = [(n, n) for n in padding]
    return lax.conv_general_dilated(
        x, weight, stride, margins, None, dilation, feature_group_count=groups, precision=_EXACT
    )


def _conv_transpose(
    x: Array,
    weight: Array,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int],
) -> Array:
    """A convolution of the spread-out input with the mirrored kernel."""
    channels, outputs, *kernel = weight.shape
    grouped = weight.reshape(groups, channels // groups, outputs, *kernel).swapaxes(1, 2)
    mirrored = jnp.flip(grouped.reshape(groups * outputs, -1, *kernel), range(2, x.ndim))
    reach = (d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True))
    margins = [(n, n + extra) for n, extra in zip(reach, output_padding, strict=True)]
    return lax.conv_general_dilated(
        x, mirrored, [1] * len(kernel), margins, stride, dilation,
        feature_group_count=groups, precision=_EXACT,
    )  # fmt: skip


@framed
def _scan(
    frame: Frame,
    *inputs: Array,
    body: Routine,
    carried: int,
    scanned: int,
    length: int,
    recompute: bool,
) -> Sequence[Array]:
    def step(state: Any, xs: Sequence[Array]) -> Any:
        inner = replace(frame, key=state[0])
        results = body(inner, *state[1], *xs, *inputs[carried + scanned :])
        return (inner.key, results[:carried]), results[carried:]

    (frame.key, carry), ys = lax.scan(
        jax.checkpoint(step) if recompute else step,
        (frame.key, inputs[:carried]),
        inputs[carried : carried + scanned],
        length,
    )
    return (*carry, *ys)


@framed
def _while(frame: Frame, *inputs: Array, body: Routine, carried: int) -> Sequence[Array]:
    inputs = lax.stop_gradient(inputs)

    def step(state: Any) -> Any:
        inner = replace(frame, key=state[0])
        carry = body(inner, *state[1], *inputs[carried:])
        return inner.key, carry

    frame.key, carry = lax.while_loop(lambda s: s[1][0], step, (frame.key, inputs[:carried]))
    return carry


_SAME_NAME = (
    "negative", "floor", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh",
    "floor_divide", "equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor",
    "real", "imag", "reshape",
)  # fmt: skip

PRIMITIVES: Lowerings = {name: getattr(jnp, name) for name in _SAME_NAME} | {
    "scalar": lambda *, value, dtype: jnp.asarray(value, dtype),
    "table": lambda *, value, dtype: jnp.asarray(value, dtype),
    "iota": lambda *, size: jnp.arange(size, dtype="int64"),
    "uniform": _draw(jax.random.uniform),
    "normal": _draw(jax.random.normal),
    "cast": _cast,
    "stop_gradient": lax.stop_gradient,
    "absolute": lambda x: jnp.where(x == 0, 0, jnp.abs(x)),
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "round_even": jnp.rint,
    "sigmoid": lax.logistic,
    "erf": lax.erf,
    "add": _broadcasting(jnp.add),
    "subtract": _broadcasting(jnp.subtract),
    "multiply": _broadcasting(jnp.multiply),
    "divide": _broadcasting(jnp.divide),
    "power": _broadcasting(_power),
    "maximum": _broadcasting(_sharing_ties(jnp.greater)),
    "minimum": _broadcasting(_sharing_ties(jnp.less)),
    "atan2": _broadcasting(_atan2),
    "where": _broadcasting(jnp.where),
    "shift_left": jnp.left_shift,
    "shift_right": jnp.right_shift,
    "complex": lambda re, im: lax.complex(*jnp.broadcast_arrays(re, im)),
    "permute": lambda x, *, order: x.transpose(order),
    "broadcast": _broadcast,
    "slice": _slice,
    "concat": lambda *parts, dim: _sliceable(jnp.concatenate(parts, dim), dim),  # For its gradient.
    "split": lambda x, *, dim, sizes: lax.split(_sliceable(x, dim), sizes, dim),
    "take": lambda x, index, *, dim: jnp.take(x, index, dim, mode="clip"),
    "take_along": lambda x, index, *, dim: jnp.take_along_axis(x, index, dim, mode="clip"),
    "scatter_add": lambda x, index, updates, *, dim: x.at[_along(index, dim)].add(updates),
    "put": _put,
    "sum": lambda x, *, dims: x.sum(dims),
    "prod": lambda x, *, dims: x.prod(dims),
    # The gradient counts the ties, in the type that it is given.
    "max": lambda x, *, dims: wide(x).max(dims).astype(x.dtype),
    "min": lambda x, *, dims: wide(x).min(dims).astype(x.dtype),
    "argmax": lambda x, *, dim: x.argmax(dim),
    "cumsum": lambda x, *, dim: x.cumsum(dim),
    "argsort": lambda x, *, dim: jnp.argsort(lax.stop_gradient(x), dim, stable=True),
    "matmul": lambda a, b: jnp.matmul(a, b, precision=_EXACT),
    "grouped_matmul": grouped_matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "solve": jnp.linalg.solve,
    "fft": jnp.fft.fft,
    "scan": _scan,
    "while": _while,
}
