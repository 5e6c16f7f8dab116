"""Holds an op to a twin written in PyTorch: the same values and gradients, in float64."""

import numpy as np
import pytest
import torch

import plait
from plait.backends.interface import Gradient
from plait.ops import tensor as T
from plait.ops.graph import flatten
from plait.ops.passes import lower
from plait.ops.registry import find_op
from plait.ops.sizes import symbol
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from tests.backends.devices import CPU


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def close(found, expected, tolerance=1e-10):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * 1e-2)


def refused(id, *args, match, **config):
    with pytest.raises(plait.InputError, match=match) as error:
        plait.call(id, *args, **config)
    assert id in str(error.value)


def same_as(twin, id, *arrays, vary=(), training=False, **config):
    """`twin` takes the inputs, then the op's parameters by name, a dot written as an underscore.

    Both the op's expansion and any kernel are tried. `vary` names the axes of each input that are
    to stay symbolic, as "B.L" does for the first and the third.
    """
    types = {}
    for i, array in enumerate(arrays):
        names = (vary[i] if i < len(vary) else "").ljust(array.ndim, ".")
        shape = (
            n if name == "." else symbol(name) for n, name in zip(array.shape, names, strict=True)
        )
        types[f"x{i}"] = TensorType(array.dtype.name, tuple(shape))

    def outputs(*inputs):
        return list(flatten(find_op(id)(*inputs, **config)).values())

    plain = trace(outputs, types, training=training, precision="fp64")
    given = plain.initial_arrays(0) | dict(zip(types, arrays, strict=True))
    given |= {name: normal(*given[name].shape, seed=i) for i, name in enumerate(plain.parameters)}
    leaves = {n: torch.tensor(x, requires_grad=x.dtype.kind == "f") for n, x in given.items()}
    learned = {name.replace(".", "_"): leaves[name] for name in plain.parameters}
    expected = twin(*(leaves[name] for name in types), **learned)
    expected = expected if isinstance(expected, tuple) else (expected,)
    weights = [normal(y.numel(), seed=7) for y in expected]
    total = sum(
        (y.flatten() * torch.tensor(w)).sum() for y, w in zip(expected, weights, strict=True)
    )
    total.backward()

    def probed(*inputs):
        ys = outputs(*inputs)
        picks = (
            T.take(T.constant(w), T.arange(y.type.size)) for y, w in zip(ys, weights, strict=True)
        )
        terms = ((y.reshape(y.type.size) * w).sum() for y, w in zip(ys, picks, strict=True))
        return {"y": ys, "probe": sum(terms)}

    graph = trace(probed, types, training=training, precision="fp64")
    gradient = Gradient("probe", tuple(n for n, leaf in leaves.items() if leaf.grad is not None))
    for run in (CPU.compile(graph, gradient), CPU.load(lower(graph), gradient)):
        result = run(CPU.feed(graph, given), 0)
        CPU.verify(graph, result.checks)
        for i, y in enumerate(expected):
            close(CPU.fetch(result.outputs[f"y.{i}"]), y.detach().numpy())
        for name in gradient.wrt:
            close(CPU.fetch(result.gradients[name]), leaves[name].grad.numpy())


def over_batches(id, batches, *, training=False, **config):
    """Each batch's output, and the last state, with the state carried from one to the next."""
    types = {
        f"x{i}": TensorType(x.dtype.name, (symbol("B"), *x.shape[1:])[: x.ndim])
        for i, x in enumerate(batches[0])
    }
    graph = trace(lambda *inputs: find_op(id)(*inputs, **config), types, training=training)
    run, state, outputs = CPU.compile(graph), CPU.feed(graph, graph.initial_arrays(0)), []
    for batch in batches:
        result = run(state | CPU.feed(graph, dict(zip(types, batch, strict=True))), 0)
        CPU.verify(graph, result.checks)
        state |= result.updates
        outputs.append(CPU.fetch(result.outputs[""]))
    return outputs, {name: CPU.fetch(array) for name, array in state.items()}
