"""Ways to look at an op beyond its values."""

import numpy as np
import pytest

import plait
from plait.backends.call import trace_call
from plait.backends.interface import Gradient
from plait.errors import InputError
from plait.ops.registry import find_op
from tests.backends.devices import CPU


def close(actual, expected, atol=1e-12):
    """To the tolerance of float64."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=atol, equal_nan=False)


def gradients(op, *args, of="", **keywords):
    """The gradient of the sum of the output `of`, for each float input and parameter."""
    graph, arrays, _ = trace_call(find_op(op), args, keywords)
    arrays |= graph.initial_arrays(0)
    wrt = tuple(name for name, array in arrays.items() if array.dtype.kind == "f")
    result = CPU.compile(graph, Gradient(of, wrt))(CPU.feed(graph, arrays), 0)
    CPU.verify(graph, result.checks)
    return {name: CPU.fetch(array) for name, array in result.gradients.items()}


def all_finite(arrays):
    return all(np.isfinite(array).all() for array in arrays.values())


def refuses(message, op, *args, **keywords):
    """The error names the op, and matches `message`."""
    with pytest.raises(InputError, match=message) as caught:
        plait.call(op, *args, **keywords)
    assert caught.value.place == op
