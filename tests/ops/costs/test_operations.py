"""What each primitive and kernel declares, against autograd."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.backends.parity import PROBE, Case, example_cases
from plait.ops import tensor as T
from plait.ops.costs.memory import footprint
from plait.ops.costs.storage import Storage
from plait.ops.costs.tape import record
from plait.ops.costs.work import total_work
from plait.ops.graph import nodes
from plait.ops.passes import lower
from plait.ops.primitives.declaration import PRIMITIVES
from plait.ops.registry import find_op
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from tests.ops.costs.truth import CPU, Eager

N = 24


def _index(*shape):
    return T.constant(np.arange(np.prod(shape)).reshape(shape) % N)


def _recurrence(recompute):
    def step(carry, x, weight):
        return [T.tanh(carry[0] @ weight + x[0])], [carry[0] * x[0]]

    return lambda a, b: T.scan(
        lambda c, x: step(c, x, b), [a], [T.stack([a, b] * 4)], recompute=recompute
    )[1][0]


_GEOMETRY = {"stride": [1], "padding": [1], "dilation": [1]}
_UNARY = "negative absolute exp expm1 log log1p sqrt sin cos tanh sigmoid erf cumsum"
_BINARY = "add subtract multiply divide power maximum minimum atan2 matmul solve"
USES = {
    **{name: lambda a, b, name=name: getattr(T, name)(a) + b for name in _UNARY.split()},
    **{name: getattr(T, name) for name in _BINARY.split()},
    **{n: lambda a, b, n=n: getattr(T, f"reduce_{n}")(a, 0) + b for n in ("sum", "max", "min")},
    "where": lambda a, b: T.where(a > b, a, b),
    "cast": lambda a, b: T.sin(a.to("float64")) + b,
    "complex": lambda a, b: T.real(T.fft(T.to_complex(a, b))),
    "slice": lambda a, b: T.sin((a + b)[:2]),
    "reshape of a permutation": lambda a, b: (
        T.sin((c := a + b).swap().reshape(-1)).sum() + T.sin(c)
    ),
    "broadcast": lambda a, b: T.sin(T.broadcast(a + b, (5, N, N))),
    "split": lambda a, b: T.split(T.concat([a, b]), [N, N])[0] * b,
    "take": lambda a, b: T.take(a, _index(N, 2), 1).sum() + b,
    "take_along": lambda a, b: T.take_along(a + b, _index(N, N)),
    "scatter_add": lambda a, b: T.scatter_add(a, _index(N, N), b),
    "put": lambda a, b: T.put(a, _index(N), b),
    "conv": lambda a, b: T.conv(a[None], b[..., None], **_GEOMETRY),
    "conv_transpose": lambda a, b: T.conv(a[None], b[..., None], output_padding=[0], **_GEOMETRY),
    "grouped_matmul": lambda a, b: T.grouped_matmul(a, T.stack([b, b]), _index(N) // (N // 2)),
    "scan": _recurrence(False),
    "scan that recomputes": _recurrence(True),
}


def assert_true_costs(case, wrt, rel=0.0):
    lowered = CPU.traits.lower(case.graph)
    tape, eager = record(lowered, wrt, [PROBE]), Eager(lowered, case.arrays, wrt, PROBE)
    resident = [variable.value for variable in lowered.variables.values()]
    work, retained = total_work(tape), footprint(tape, {}, resident).retained
    assert sum(retained.values()) == pytest.approx(eager.saved(), rel=rel, abs=8)
    assert (work.forward, work.training) == pytest.approx(eager.flops(), rel=rel)


@pytest.mark.parametrize("wrt", ["a", "b", "ab"])
@pytest.mark.parametrize("name", USES)
def test_a_primitive_keeps_and_computes_what_it_declares(name, wrt):
    rng, matrix = np.random.default_rng(0), TensorType("float32", (N, N))
    arrays = {key: rng.uniform(1, 2, (N, N)).astype(np.float32) for key in "ab"}
    case = Case.of(name, trace(USES[name], {"a": matrix, "b": matrix}), arrays)
    # A loop's passes are costed alike, though its first and last may need less.
    assert_true_costs(case, tuple(wrt), rel=0.15 if "scan" in name.split() else 0)


def test_no_primitive_that_keeps_or_multiplies_is_left_out():
    matrix = TensorType("float32", (N, N))
    graphs = (trace(use, {"a": matrix, "b": matrix}) for use in USES.values())
    covered = {node.operation.name for graph in graphs for node in nodes(graph.body)}
    differentiable = {name for name, primitive in PRIMITIVES.items() if primitive.differentiable}
    assert differentiable - covered == {"imag", "normal", "uniform", "iota", "prod"}


@pytest.mark.parametrize("id", sorted({kernel.name for kernel in CPU.traits.kernels}))
def test_a_kernel_keeps_and_computes_what_it_declares(id):
    for case in example_cases(find_op(id)):
        if "label_smoothing" not in case.name:  # That also keeps a few bytes for each row.
            assert_true_costs(case, case.gradient.wrt)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 3]), min_size=1, max_size=4), st.data())
def test_a_reshape_shares_memory_exactly_when_it_does_in_pytorch(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    step = data.draw(st.sampled_from([1, 2]))

    def moved(x):
        return x.permute(*order)[::step]

    source = torch.zeros(shape)
    factors = data.draw(st.permutations(list(moved(source).shape)))
    cut = data.draw(st.integers(0, len(factors)))
    target = (int(np.prod(factors[:cut])), *factors[cut:])
    is_view = False
    with suppress(RuntimeError):
        is_view = moved(source).view(target) is not None

    graph = lower(
        trace(lambda x: moved(x).reshape(*target), {"x": TensorType("float32", tuple(shape))})
    )
    owner = Storage(record(graph).entries, {}).owner(graph.outputs[""])
    assert (owner is graph.inputs["x"]) == is_view
