"""Primitives that move elements without computing. Opcodes 70 to 89.

Indices must be in range, for frameworks differ in what they do otherwise. Pass indices that come
from data through `tensor.checked_index` first.

An index that repeats makes a sum, of values or of gradients, which frameworks add up one term at a
time in the tensor's own type. In bfloat16 that stalls at 256 terms, so it is done in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait.errors import InputError
from plait.ops.primitives.declaration import Primitive, keeps_input, keeps_inputs, nothing
from plait.ops.primitives.sources import common, constant, full_precision
from plait.ops.sizes import Shape, Size, larger, may_equal, product, show, smaller
from plait.ops.types import INDEX, DType, TensorType, axis, broadcast_shapes, is_integer
from plait.ops.value import Value


def _resized(x: TensorType, dim: int, *sizes: Size) -> TensorType:
    return TensorType(x.dtype, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


def _reshaped(x: TensorType, *, shape: Shape) -> TensorType:
    if not may_equal(product(shape), x.size) or any(isinstance(n, int) and n < 0 for n in shape):
        raise InputError(f"cannot reshape {show(x.shape)} to {show(shape)}")
    return TensorType(x.dtype, shape)


def _permuted(x: TensorType, *, order: tuple[int, ...]) -> TensorType:
    if sorted(order) != list(range(len(x.shape))):
        raise InputError(f"{list(order)} is not an order of the axes of {show(x.shape)}")
    return TensorType(x.dtype, tuple(x.shape[i] for i in order))


def _broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    if broadcast_shapes(x.shape, shape) != shape:
        raise InputError(f"cannot broadcast {show(x.shape)} to {show(shape)}")
    return TensorType(x.dtype, shape)


def _sliced(x: TensorType, *, dim: int, start: Size, size: Size, step: int) -> TensorType:
    return _resized(x, dim, size)


def _joined(*parts: TensorType, dim: int) -> TensorType:
    if len({(len(part.shape), _resized(part, dim)) for part in parts}) > 1:
        shapes = " and ".join(show(part.shape) for part in parts)
        raise InputError(f"cannot join {shapes} along dim {dim}")
    return _resized(parts[0], dim, sum(part.shape[dim] for part in parts))


def _along(x: TensorType, index: TensorType, *updates: TensorType, dim: int) -> TensorType:
    if len(index.shape) != len(x.shape) or _resized(index, dim).shape != _resized(x, dim).shape:
        raise InputError(f"indices {show(index.shape)} do not fit {show(x.shape)} at dim {dim}")
    return x if updates else TensorType(x.dtype, index.shape)


def _put(x: TensorType, index: TensorType, rows: TensorType, *, dim: int, **_: bool) -> TensorType:
    if len(index.shape) != 1 or rows != _resized(x, dim, *index.shape):
        raise InputError(f"cannot put {rows} at {show(index.shape)} indices of {x}")
    return x


_VIEW: dict[str, Any] = {"elementwise": nothing, "view": True, "keeps_zero": all}
RESHAPE = Primitive("reshape", 70, _reshaped, passes_gradient=True, **_VIEW)
PERMUTE = Primitive("permute", 71, _permuted, passes_gradient=True, **_VIEW)
BROADCAST = Primitive("broadcast", 72, _broadcast, **_VIEW)
# `size` elements from `start`, `step` apart, all of them in range.
SLICE = Primitive("slice", 73, _sliced, **_VIEW)
CONCAT = Primitive("concat", 74, _joined, keeps_zero=all)
# Slices could do this, but the gradient of each would be as large as the whole input.
SPLIT = Primitive(
    "split", 79, lambda x, *, dim, sizes: tuple(_resized(x, dim, n) for n in sizes), **_VIEW
)
TAKE = Primitive(
    "take", 75, lambda x, index, *, dim: _resized(x, dim, *index.shape), retains=keeps_input(1)
)
TAKE_ALONG = Primitive("take_along", 76, _along, retains=keeps_inputs)
SCATTER_ADD = Primitive(
    "scatter_add", 77, _along, retains=lambda node, needed: node.inputs[1 : 1 + needed[2]]
)
PUT = Primitive("put", 78, _put, retains=lambda node, needed: node.inputs[1 : 2 + needed[2]])


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """One size may be -1."""
    if list(shape).count(-1) == 1 and (rest := product(n for n in shape if n != -1)) != 0:
        if isinstance(rest, int) and isinstance(x.type.size, int) and x.type.size % rest:
            raise InputError(f"cannot reshape {show(x.shape)} to {show(shape)}")
        shape = [x.type.size // rest if n == -1 else n for n in shape]
    return x if tuple(shape) == x.shape else RESHAPE(x, shape=tuple(shape))


def permute(x: Value, order: Sequence[int]) -> Value:
    order = tuple(axis(dim, x.ndim) for dim in order)
    return x if order == tuple(range(x.ndim)) else PERMUTE(x, order=order)


def swap(x: Value, a: int = -2, b: int = -1) -> Value:
    order = list(range(x.ndim))
    a, b = axis(a, x.ndim), axis(b, x.ndim)
    order[a], order[b] = b, a
    return permute(x, order)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.ndim))
    order.insert(axis(target, x.ndim), order.pop(axis(source, x.ndim)))
    return permute(x, order)


def unsqueeze(x: Value, dim: int) -> Value:
    dim = axis(dim, x.ndim + 1)
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    return x if tuple(shape) == x.shape else BROADCAST(x, shape=tuple(shape))


def full(shape: Sequence[Size], value: float, dtype: DType | None = None) -> Value:
    return broadcast(constant(value, dtype), shape)


def narrow(x: Value, dim: int, start: Size, size: Size, step: int = 1) -> Value:
    """`size` elements from `start`. The caller sees to it that they are in range."""
    dim = axis(dim, x.ndim)
    if (start, size, step) == (0, x.shape[dim], 1):
        return x
    return SLICE(x, dim=dim, start=start, size=size, step=step)


def subscript(x: Value, index: Any) -> Value:
    items = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(item, Value) for item in items):
        raise InputError("a tensor cannot be an index", hint="use tensor.take or tensor.where")
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise InputError(f"needs at least {x.ndim - spare} axes, got {show(x.shape)}")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * spare
    shape: list[Size] = []
    dim = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = x.shape[dim]
        if isinstance(item, slice):
            x = _slice(x, dim, item)
            shape.append(x.shape[dim])
        elif isinstance(item, int) and isinstance(length, int) and not -length <= item < length:
            raise InputError(f"index {item} is out of range for an axis of {length}")
        else:
            x = narrow(x, dim, _from_front(item, length), 1)
        dim += 1
    return reshape(x, shape)


def _from_front(position: Size, length: Size) -> Size:
    return length + position if isinstance(position, int) and position < 0 else position


def _slice(x: Value, dim: int, span: slice) -> Value:
    """Bounds are clipped to a fixed axis, and trusted to be within a symbolic one."""
    length, step = x.shape[dim], span.step or 1
    if step < 0:
        raise InputError("a slice's step must be positive", hint="reverse with tensor.flip")
    start = 0 if span.start is None else _from_front(span.start, length)
    stop = length if span.stop is None else _from_front(span.stop, length)
    if isinstance(length, int) and isinstance(start, int) and isinstance(stop, int):
        start = smaller(larger(start, 0), length)
        stop = smaller(larger(stop, start), length)
    return narrow(x, dim, start, (stop - start + step - 1) // step, step)


def concat(parts: Sequence[Value], dim: int = -1) -> Value:
    if len(parts) == 1:
        return parts[0]
    return CONCAT(*common(*parts), dim=axis(dim, parts[0].ndim))


def split(x: Value, sizes: Sequence[Size], dim: int = -1) -> tuple[Value, ...]:
    dim = axis(dim, x.ndim)
    if not may_equal(sum(sizes), x.shape[dim]):
        raise InputError(f"cannot split an axis of {x.shape[dim]} into {show(sizes)}")
    return SPLIT.emit(x, dim=dim, sizes=tuple(sizes)) if len(sizes) > 1 else (x,)


def stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return concat([unsqueeze(part, dim) for part in parts], dim)


def pad(x: Value, dim: int, before: Size, after: Size, value: float = 0) -> Value:
    dim = axis(dim, x.ndim)

    def margin(size: Size) -> list[Value]:
        return [] if size == 0 else [full(_resized(x.type, dim, size).shape, value, x.dtype)]

    return concat([*margin(before), x, *margin(after)], dim)


def _index(index: Value) -> Value:
    if not is_integer(index.dtype):
        raise InputError(f"indices must be integers, got {index.dtype}")
    return index.to(INDEX)


def take(x: Value, index: Value, dim: int = 0) -> Value:
    """As numpy.take: the axis `dim` is replaced by the axes of `index`."""
    source = x if index.type.size == 1 else full_precision(x)
    return TAKE(source, _index(index), dim=axis(dim, x.ndim)).to(x.dtype)


def take_along(x: Value, index: Value, dim: int = -1) -> Value:
    """As numpy.take_along_axis, with `index` broadcast to the other axes of `x`."""
    dim = axis(dim, x.ndim)
    shape = _resized(x.type, dim, index.shape[dim - x.ndim]).shape
    source = x if shape[dim] == 1 else full_precision(x)
    return TAKE_ALONG(source, broadcast(_index(index), shape), dim=dim).to(x.dtype)


def scatter_add(x: Value, index: Value, updates: Value, dim: int = -1) -> Value:
    """As torch.scatter_add, with `index` broadcast to `updates`."""
    index = broadcast(_index(index), updates.shape)
    totals = full_precision(x)
    return SCATTER_ADD(totals, index, updates.to(totals.dtype), dim=axis(dim, x.ndim)).to(x.dtype)


def put(x: Value, index: Value, rows: Value, dim: int = 0, *, donate: bool = False) -> Value:
    """As torch.index_copy: `x` with `rows` at the distinct positions `index` along `dim`.

    With `donate`, nothing reads `x` again, inside the graph or out, so a backend may overwrite it.
    """
    donation = {"donate": True} if donate else {}
    return PUT(x, _index(index), rows.to(x.dtype), dim=axis(dim, x.ndim), **donation)
