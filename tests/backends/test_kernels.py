"""Every native kernel against its expansion inside its guard, and absent outside it."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from plait.backends.parity import (
    differences,
    example_case,
    example_cases,
    kernel_disagreements,
    kernels_in,
)
from plait.ops.examples import examples
from plait.ops.passes import lower
from plait.ops.registry import find_op
from tests.backends.devices import BACKENDS, CPU

KERNELS = {
    f"{label}-{kernel.name}": (backend, kernel)
    for label, backend in BACKENDS.items()
    for kernel in backend.traits.kernels
}
each_kernel = pytest.mark.parametrize(("backend", "kernel"), KERNELS.values(), ids=KERNELS)


def qkv(queries=3, keys=3, batch=2):
    shapes = (2, 2, queries, 4), (batch, 2, keys, 4), (batch, 2, keys, 4)
    return ", ".join(f"normal{shape}" for shape in shapes)


def called(id, source):
    declared = replace(find_op(id), examples=(source,))
    return example_case(declared, examples(declared)[0])


@pytest.mark.parametrize(
    ("framework", "label"), [("torch", "cpu"), ("jax", "xla:cpu"), ("mlx", "metal:cpu")]
)
def test_what_is_declared_is_implemented(framework, label):
    pytest.importorskip(framework)
    implemented = importlib.import_module(f"plait.backends.{framework}.kernels").KERNELS
    assert {kernel.name for kernel in BACKENDS[label].traits.kernels} == implemented.keys()


@each_kernel
def test_a_kernel_agrees_with_its_expansion(backend, kernel):
    inside = [c for c in example_cases(find_op(kernel.name)) if kernel in kernels_in(c, backend)]
    assert inside, "no example of the op is inside the kernel's guard"
    for case in inside:
        assert not kernel_disagreements(case, backend), case.name


@each_kernel
def test_a_kernel_agrees_in_mixed_precision(backend, kernel):
    declared = find_op(kernel.name)
    for example in examples(declared):
        case = example_case(declared, example, "bf16")
        if not case.graph.random:
            expanded = case.observe(backend, backend.load(lower(case.graph), case.gradient))
            # bfloat16 has 8 bits, so this is four roundings.
            assert not list(differences(case.observe(backend), expanded, 2**-6)), case.name


@each_kernel
def test_a_kernel_steps_aside_when_its_guard_objects(backend, kernel):
    objecting = replace(kernel, guard=lambda call: "no")
    traits = replace(backend.traits, kernels=[objecting])
    for case in example_cases(find_op(kernel.name)):
        expected = [node.operation for node in lower(case.graph).body]
        assert [node.operation for node in traits.lower(case.graph).body] == expected


OUTSIDE = [
    ("cpu", "attention.sdpa", qkv(batch=1)),
    ("cpu", "attention.sdpa", f"{qkv()}, integers(2, 3) > 0"),
    ("cpu", "activation.gelu", "integers(5, 3)"),
    ("cpu", "math.layernorm", "integers(9, 2, 4)"),
    ("cpu", "projection.linear", "integers(9, 2, 4), out_features=2"),
    ("cpu", "train.loss.cross_entropy", "normal(2, 3), probabilities(2, 3)"),
    ("xla:cpu", "attention.sdpa", qkv(batch=1)),
    ("metal:cpu", "attention.sdpa", qkv(batch=1)),
    ("metal:cpu", "attention.sdpa", f"{qkv(keys=2)}, causal=True"),
    ("metal:cpu", "attention.sdpa", f"{qkv()}, integers(2, 3, 3) > 0"),
    ("metal:cpu", "attention.sdpa", f"{qkv()}, dropout=1"),
    ("metal:cpu", "math.layernorm", "integers(9, 2, 4)"),
]


@pytest.mark.parametrize(("label", "id", "source"), [row for row in OUTSIDE if row[0] in BACKENDS])
def test_outside_the_guard_the_expansion_runs(label, id, source):
    case = called(id, source)
    assert id not in {kernel.name for kernel in kernels_in(case, BACKENDS[label])}
    expanded = case.observe(CPU, CPU.load(lower(case.graph), case.gradient))
    assert not list(differences(case.observe(BACKENDS[label]), expanded))


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize(
    "rest", [f"{qkv()}, np.arange(3)[:, None] > np.arange(3)", f"{qkv(keys=2)}, causal=True"]
)
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(backend, rest):
    found = called("attention.sdpa", rest).observe(backend)
    assert not found["output"][:, :, 0].any()
    assert all(np.isfinite(array).all() for array in found.values())
