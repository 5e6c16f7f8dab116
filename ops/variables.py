"""Parameters and state, as an op asks for them."""

from __future__ import annotations

from collections.abc import Sequence

from plait.errors import InputError
from plait.ops.graph import Merge, Variable
from plait.ops.initial import ZEROS, Constraint, Init
from plait.ops.primitives.elementwise import exp, sigmoid
from plait.ops.primitives.sources import matmul_precision
from plait.ops.sizes import Size
from plait.ops.tracing import couple_rows, tracer
from plait.ops.types import DType, TensorType
from plait.ops.value import Value

_MERGEABLE = {"mean": ("float32", "float64"), "sum": ("float32", "float64", "int32", "int64")}


def parameter(
    name: str, shape: Sequence[Size], init: Init, constraint: Constraint | None = None
) -> Value:
    """A trainable array called `name` in the current scope.

    With a constraint, the value is always positive or always within (0, 1), and `init` is given
    in those terms.
    """
    current = tracer()
    low, high = init.value - init.bound, init.value + init.bound
    if constraint and (init.std or low <= 0 or (constraint == "unit" and high >= 1)):
        allowed = "above 0" if constraint == "positive" else "between 0 and 1"
        raise InputError(f"{name} must start {allowed}", hint="give init a value and a bound")
    _, value = _declare(current.parameters, name, shape, current.float, init, constraint)
    if constraint:
        value = exp(value) if constraint == "positive" else sigmoid(value)
    if current.numerics == "low":
        value = matmul_precision(value)
    current.learned[name] = value
    return value


class State:
    """An array that is kept between calls and in checkpoints, but is not trained.

    `merge` says what several workers make of their copies after an update: the `mean` of them,
    weighted by rows, or the `sum` of their changes. Without it, training takes one worker only.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[Size],
        init: Init = ZEROS,
        dtype: DType | None = None,
        *,
        merge: Merge | None = None,
    ) -> None:
        current = tracer()
        dtype = dtype or current.float
        if merge is not None and dtype not in _MERGEABLE.get(merge, ()):
            raise InputError(
                f"state {name} of {dtype} cannot have merge={merge!r}",
                hint="'mean' takes float32 and float64, and 'sum' also int32 and int64",
            )
        self._merge = merge
        self._name, self._start = _declare(current.state, name, shape, dtype, init, merge=merge)

    @property
    def value(self) -> Value:
        return tracer().updates.get(self._name, self._start)

    def assign(self, value: Value) -> Value:
        if tracer().in_loop:
            raise InputError("state cannot be assigned inside a loop", hint="carry it instead")
        value = value.to(self._start.dtype)
        if value.shape != self._start.shape:
            raise InputError(f"state {self._name} is {self._start.type}, not {value.type}")
        if self._merge:  # Each worker then sees a value of its own, which the key must know.
            couple_rows()
        tracer().updates[self._name] = value
        return value


def _declare(
    table: dict[str, Variable],
    name: str,
    shape: Sequence[Size],
    dtype: DType,
    init: Init,
    constraint: Constraint | None = None,
    merge: Merge | None = None,
) -> tuple[str, Value]:
    current = tracer()
    asked = full = current.qualify(name)
    if asked in current.claimed:
        raise InputError(
            f"two ops both create {asked}", hint='name each of them, as in linear.at("up")(x, ...)'
        )
    current.claimed.add(asked)
    for prefix, owner in reversed(current.shared):
        if full.startswith(f"{prefix}."):
            full = owner + full.removeprefix(prefix)
    owns = full not in current.ties and full == asked
    full = current.ties.get(full, full)

    type = TensorType(dtype, tuple(shape))
    value = table[full].value if full in table else current.value(type)
    if value.type != type:
        raise InputError(f"{asked} is {type}, but is tied to {full}, which is {value.type}")
    if owns or full not in table:  # The owner decides how it starts, whoever asks first.
        table[full] = Variable(value, init, table is current.parameters, constraint, merge)
    return full, value
