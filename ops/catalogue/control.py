"""Repetition, and tensors on their own: parameters, positions and casts."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from plait.errors import InputError
from plait.ops import ZEROS, Init, Size, Subgraph, Value, op, parameter
from plait.ops import tensor as T
from plait.ops.graph import Constraint, flatten
from plait.ops.tracing import named, tracer
from plait.ops.types import DType, axis

MAX_REPEATS = 10_000


@op(
    "control.repeat",
    formula="body(body(... body(x))), or without a body, concat([x] * count, dim)",
    refs=["numpy.tile"],
    example=["normal(2, 3), count=3", "normal(2, 3), count=2, body=lambda x: x * x + 1"],
)
def repeat(
    x: Value,
    *more: Value,
    count: Annotated[int, Field(ge=0, le=MAX_REPEATS)],
    dim: int = 0,
    body: Subgraph | None = None,
    share_weights: bool = False,
) -> Any:
    """Applies `body` `count` times, or without one joins `count` copies of x along `dim`.

    The body gets all the inputs, and its outputs replace the first of them for the next pass.
    Pass i has its parameters under the name i, or uses those of pass 0 with `share_weights`.
    """
    if body is None:
        if more:
            raise InputError("takes one input unless it has a body")
        return T.concat([x] * count, dim) if count else T.narrow(x, dim, 0, 0)
    current = tracer()
    values, result = [x, *more], x
    for index in map(str, range(count)):
        path = current.qualify(index)
        current.layers.append(path)
        sharing = [(path, current.qualify("0"))] if share_weights else []
        with current.within(shared=(*current.shared, *sharing)):
            inputs = {str(position): value for position, value in enumerate(values)}
            result = named(index, "", inputs, {}, lambda site: body(*site.inputs.values()))
        outputs = list(flatten(result).values())
        if len(outputs) > len(values):
            raise InputError(f"the body gives {len(outputs)} outputs for {len(values)} inputs")
        values[: len(outputs)] = outputs
    return result


@op(
    "tensor.parameter",
    formula="weight, or exp(weight) if positive, or sigmoid(weight) if unit",
    refs=["torch.nn.Parameter"],
    example=["shape=[2, 3], init={'std': 1}", "shape=[2], init=0.5, constraint='positive'"],
)
def free_parameter(
    *, shape: tuple[Size, ...] = (), init: Init = ZEROS, constraint: Constraint | None = None
) -> Value:
    """A trainable tensor, which a constraint keeps positive or between 0 and 1."""
    return parameter("weight", shape, init, constraint)


@op(
    "tensor.cast",
    formula="x as dtype",
    refs=["torch.Tensor.to"],
    example=["integers(5, 3), dtype='float32'", "3 * normal(4), dtype='int32'"],
)
def cast(x: Value, *, dtype: DType) -> Value:
    """Changes the element type. Floats become integers by rounding towards zero."""
    return x.to(dtype)


@op(
    "tensor.positions",
    formula="0, 1, ..., x.shape[dim] - 1",
    refs=["torch.arange"],
    differentiable=False,
)
def positions(x: Value, *, dim: int = 1) -> Value:
    """The indices of one axis of x."""
    return T.arange(x.shape[axis(dim, x.ndim)])


@op("tensor.stop_gradient", formula="x", refs=["torch.Tensor.detach"], differentiable=False)
def stop_gradient(x: Value) -> Value:
    """Passes values on, and no gradient back."""
    return T.stop_gradient(x)
