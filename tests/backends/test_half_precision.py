"""A running sum in bfloat16 stalls at 256 terms, so no backend may keep one, in either pass."""

import numpy as np
import pytest
import torch

from plait.backends.functional import random_key
from plait.backends.interface import Gradient
from plait.backends.parity import example_case
from plait.backends.torch import linear as torch_linear
from plait.ops import tensor as T
from plait.ops.examples import examples
from plait.ops.registry import all_ops, find_op
from plait.ops.tracing import Tracer, trace
from plait.ops.types import TensorType
from tests.backends.devices import CPU, host, on_every_backend

MANY = 1500
SLIDING = {"stride": [1], "padding": [0], "dilation": [1]}
OVERLAPPING = {"kernel_size": 25, "stride": 1, "padding": 12}


def op(id, **config):
    return lambda *inputs: find_op(id)(*inputs, **config)


def zeros(*shape):
    return T.full(shape, 0)


# Each adds up hundreds of terms of one sign. The shapes are those of its inputs.
LONG_SUMS = {
    "conv bias": (op("convolution.conv2d", out_channels=2, kernel_size=3), (8, 2, 32, 32)),
    "linear bias": (op("projection.linear", out_features=2), (32, 32, 4)),
    "broadcasts": (
        lambda a, b, c, d: T.where(a > 0, (a * b) / c, 0) - T.broadcast(d, a.shape),
        *((30, 30, 2), (2,), (), (1, 1, 2)),
    ),
    "ties": (lambda a: (a - T.stop_gradient(a)).max((0, 1)), (30, 30, 2)),
    "take": (lambda a: T.take(a, zeros(MANY)), (2, 2)),
    "take_along": (lambda a: T.take_along(a, zeros(2, MANY)), (2, 2)),
    "scatter_add": (lambda a, b: T.scatter_add(a, zeros(MANY), b), (2,), (MANY,)),
    "cumsum": (T.cumsum, (MANY,)),
    "captured by a loop": (
        lambda a, b: T.scan(lambda _, x: ((), (x[0] * b,)), [], [a])[1][0],
        *((600, 2), (2,)),
    ),
    "conv weight": (lambda a, b: T.conv(a, b, **SLIDING), (600, 2, 3), (2, 2, 3)),
    "transposed conv weight": (
        lambda a, b: T.conv(a, b, output_padding=[0], **SLIDING),
        *((600, 2, 1), (2, 2, 3)),
    ),
    "avg_pool2d": (op("pooling.avg_pool2d", **OVERLAPPING), (1, 1, 32, 32)),
    "max_pool2d": (op("pooling.max_pool2d", **OVERLAPPING), (1, 1, 32, 32)),
    "values of blocked attention": (
        lambda v: op("attention.sliding_window", window=500, block_size=1, causal=False)(
            T.full((1, 1, 120, 2), 0, v.dtype), T.full(v.shape, 0, v.dtype), v
        ),
        (1, 1, 3, 2),
    ),
}


def total_and_gradients(backend, function, shapes, precision):
    """The inputs are exact in bfloat16, so that only the arithmetic differs."""
    rng = np.random.default_rng(0)
    inputs = {f"x{i}": np.float32(rng.integers(64, 128, s) / 128) for i, s in enumerate(shapes)}
    dtype = "bfloat16" if precision == "bf16" else "float32"
    graph = trace(
        lambda *xs: {"y": T.full_precision(function(*(x.to(dtype) for x in xs)))},
        {name: TensorType("float32", x.shape) for name, x in inputs.items()},
        precision=precision,
    )
    run = backend.compile(graph, Gradient("y", (*inputs, *graph.trainable)))
    result = run(backend.feed(graph, inputs | graph.initial_arrays(0)), 0)
    return {name: backend.fetch(x) for name, x in (result.outputs | result.gradients).items()}


@on_every_backend
@pytest.mark.parametrize("case", LONG_SUMS)
def test_long_sums_are_within_a_few_roundings_of_float32(backend, case):
    function, *shapes = LONG_SUMS[case]
    found = total_and_gradients(backend, function, shapes, "bf16")
    for name, expected in total_and_gradients(CPU, function, shapes, "fp32").items():
        assert np.abs(found[name] - expected).max() <= 2**-6 * np.abs(expected).max(), name


def half_sums(jaxpr):
    """Its reductions in bfloat16. Products accumulate in float32 by themselves."""
    from jax.extend.core import subjaxprs

    for equation in jaxpr.eqns:
        if equation.primitive.name in ("reduce_sum", "cumsum", "reduce_window_sum"):
            terms, total = equation.invars[0].aval, equation.outvars[0].aval
            adds = terms.size > total.size or equation.primitive.name != "reduce_sum"
            if adds and total.dtype.name == "bfloat16":
                yield f"{equation.primitive.name} of {terms}"
    for inner in subjaxprs(jaxpr):
        yield from half_sums(inner)


def test_no_op_has_xla_reduce_in_bfloat16(monkeypatch):
    """Whatever the size, since it is read from the traced program."""
    backend, jax = host("xla"), pytest.importorskip("jax")
    declare = Tracer.input

    def as_an_activation(tracer, name, type):
        value = declare(tracer, name, type)
        return value.to("bfloat16") if value.dtype == "float32" else value

    monkeypatch.setattr(Tracer, "input", as_an_activation)
    found = {}
    for declared in all_ops().values():
        # The others never compute in bfloat16.
        if declared.differentiable and declared.numerics != "full" and is_built_in(declared):
            for example in examples(declared):
                case = example_case(declared, example, "bf16")
                pure = backend.pure(backend.traits.lower(case.graph), case.gradient)
                with backend.settings():
                    program = jax.make_jaxpr(pure)(
                        backend.feed(case.graph, case.arrays), random_key(0)
                    )
                found[case.name] = list(half_sums(program.jaxpr))
    assert len(found) > 100
    assert not {name: sums for name, sums in found.items() if sums}


def is_built_in(declared):
    return declared.function.__module__.startswith("plait.")


def test_a_large_linear_layer_has_its_gradients_on_a_cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(torch_linear, "_has_bf16", lambda: False)
    draw = torch.Generator().manual_seed(0)
    shapes = [(2, 3, 512), (512, 512), (512,), (2, 3, 512)]
    *given, upstream = (torch.randn(shape, generator=draw).bfloat16() for shape in shapes)

    def gradients(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in given]
        return torch.autograd.grad(function(*leaves), leaves, upstream.to(dtype))

    exact = [x.bfloat16() for x in gradients(torch.nn.functional.linear, torch.float64)]
    torch.testing.assert_close(list(gradients(torch_linear.linear, torch.bfloat16)), exact)
