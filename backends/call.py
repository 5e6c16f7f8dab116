"""Running one op on NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np

from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend
from plait.errors import InputError, located, suggest
from plait.ops.graph import Arrays, Graph, flatten
from plait.ops.registry import Op, find_op
from plait.ops.schema import validate
from plait.ops.tracing import Tracer
from plait.ops.types import DType, Precision, TensorType
from plait.ops.value import Value


def trace_call(
    declared: Op[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    training: bool = False,
    precision: Precision = "fp32",
) -> tuple[Graph, Arrays, Any]:
    """The graph of one call, the arrays for its inputs, and the op's own result.

    Python numbers are constants of the graph. Its floats are float64 if any input is.
    """
    with located(declared.id):
        inputs, config = declared.bind(args, keywords)
        arrays: Arrays = {}
        for name, given in inputs.items():
            spread = declared.signature.parameters[name].kind.name == "VAR_POSITIONAL"
            for key, part in enumerate(given) if spread else [(None, given)]:
                if part is not None and type(part) not in (bool, int, float):
                    arrays[name if key is None else f"{name}.{key}"] = _as_array(name, part)
    dtypes = {array.dtype.name for array in arrays.values()}
    wide = bool(dtypes & {"float64", "complex128"})
    with Tracer(training, "fp64" if wide else precision).active() as recording:
        values = {
            name: recording.input(name, TensorType(array.dtype.name, array.shape))  # type: ignore[arg-type]
            for name, array in arrays.items()
        }
        for name, given in inputs.items():
            if declared.signature.parameters[name].kind.name == "VAR_POSITIONAL":
                inputs[name] = [values.get(f"{name}.{i}", part) for i, part in enumerate(given)]
            else:
                inputs[name] = values.get(name, given)
        result = declared.apply(inputs, config)
        return recording.finish(result), arrays, result


def call(
    op: str,
    *args: Any,
    backend: str = "cpu",
    device: str | None = None,
    training: bool = False,
    seed: int = 0,
    parameters: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Run an op on arrays, and give an array, or a tuple of them if it has several outputs.

    Other keywords are the op's inputs and config. What the op learns starts from `seed`, unless
    `parameters` gives it by name, as in `parameters={"weight": w}`.
    """
    choice = validate(BackendChoice, {"name": backend, "device": device}, "backend")
    graph, arrays, result = trace_call(find_op(op), args, keywords, training=training)
    variables = graph.initial_arrays(seed)
    for name, given in (parameters or {}).items():
        if name not in variables:
            raise InputError(f"has no parameter {name!r}", place=op, hint=suggest(name, variables))
        if np.shape(given) != variables[name].shape:
            shapes = f"{list(variables[name].shape)}, got {list(np.shape(given))}"
            raise InputError(f"{name} must be {shapes}", place=op)
        variables[name] = np.asarray(given)
    outputs = open_backend(choice).run(graph, arrays | variables, seed)
    return _rebuilt(result, {value: outputs[name] for name, value in flatten(result).items()})


def _as_array(name: str, given: Any) -> Any:
    if isinstance(given, str | bytes):
        return np.frombuffer(given.encode() if isinstance(given, str) else given, np.uint8)
    try:
        array = np.asarray(given)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths") from None
    if array.dtype.name not in get_args(DType):
        raise InputError(f"{name} must hold numbers, got {array.dtype}")
    return array


def _rebuilt(result: Any, arrays: Mapping[Value, Any]) -> Any:
    if result is None or isinstance(result, Value):
        return arrays.get(result)  # type: ignore[arg-type]
    if isinstance(result, Mapping):
        return {key: _rebuilt(part, arrays) for key, part in result.items()}
    parts = [_rebuilt(part, arrays) for part in result]
    return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)
