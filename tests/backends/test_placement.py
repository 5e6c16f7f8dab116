"""What can be checked for a GPU or a TPU without having one."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from plait.backends.functional import FunctionalLearner, random_key
from plait.backends.interface import Gradient
from plait.backends.parity import example_cases, small_decoder
from plait.backends.torch.backend import TorchBackend
from plait.backends.torch.traits import torch_traits
from plait.ops.graph import nodes
from plait.ops.passes import select
from plait.ops.registry import find_op
from tests.backends.corners import CORNERS
from tests.backends.devices import CPU, host
from tests.backends.training import learner_for, text
from tests.templates import model_of

# A fake tensor has no values, and a `while` loop has to read one.
CASES = [
    case
    for case in CORNERS + [c for k in CPU.traits.kernels for c in example_cases(find_op(k.name))]
    if not any(node.operation.name == "while" for node in nodes(case.graph.body))
]


class Elsewhere(TorchBackend):
    """Under FakeTensorMode, mixing its tensors with the host's is an error, as on a GPU."""

    def __init__(self):
        super().__init__(torch_traits("meta"))

    def place(self, array, dtype=None):
        dtype = getattr(torch, dtype or array.dtype.name)
        return torch.empty(np.shape(array), dtype=dtype, device="meta")


def test_the_check_notices_a_tensor_left_on_the_host():
    with FakeTensorMode(), pytest.raises(RuntimeError, match="device"):
        Elsewhere().place(np.ones(2)) + torch.arange(2)


def test_every_primitive_and_kernel_stays_on_its_device_and_reads_nothing_back():
    backend = Elsewhere()
    with FakeTensorMode():
        for case in CASES:
            run = backend.compile(case.graph, case.gradient)
            result = run(backend.feed(case.graph, case.arrays), 0)
            made = [*result.outputs.values(), *result.gradients.values(), *result.checks]
            assert {tensor.device.type for tensor in made} == {"meta"}, case.name


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_whole_update_stays_on_its_device_and_reads_nothing_back(optimizer):
    with FakeTensorMode():
        model = small_decoder("bf16")
        learner = learner_for(Elsewhere(), model, optimizer, clip=1.0, precision="bf16")
        outcome = learner.step([text(0), text(1)], 0.01, 0)
    made = [*outcome[:3], *outcome.checks[0], *learner.arrays.values()]
    assert {tensor.device.type for tensor in made} == {"meta"}


def exported(backend, platform, function, *arguments):
    jax = pytest.importorskip("jax")
    with backend.settings():
        return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_primitive_lowers_for_an_accelerator(platform):
    backend = host("xla")
    for case in CORNERS:
        pure = backend.pure(backend.traits.lower(case.graph), case.gradient)
        arrays = backend.feed(case.graph, case.arrays)
        module = exported(backend, platform, lambda *a, f=pure: tuple(f(*a)), arrays, random_key(0))
        assert "lapack" not in module, case.name


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_whole_update_lowers_for_an_accelerator(platform, precision, monkeypatch):
    backend = host("xla")
    monkeypatch.setattr(backend, "stage", lambda function, **_: function)
    learner = learner_for(backend, small_decoder(precision), "adamw", clip=1.0, precision=precision)
    assert isinstance(learner, FunctionalLearner)
    inputs, key = backend.feed(learner.graph, text(0)), random_key(0)
    arguments = learner.arrays, inputs, key, np.float32(0.01), key
    module = exported(backend, platform, learner._whole, *arguments)
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert all(("bf16" in line) == (precision == "bf16") for line in products)
    assert "xf64" not in module and "<f64" not in module


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_scanned_layers_and_both_kernels_lower_for_an_accelerator(platform):
    backend = host("xla")
    model = model_of("llama", layers=3, width=8, heads=2, vocab=4099, dropout=0.1)
    graph = select(model.graph(training=True, precision="bf16"), ["loss.sum"])
    pure = backend.pure(backend.traits.lower(graph), Gradient("loss.sum", graph.trainable))
    ids = np.zeros((1, 8192), np.int64)
    arrays = graph.initial_arrays(0) | {"tokens": ids, "targets": ids}
    module = exported(backend, platform, lambda *a: tuple(pure(*a)), arrays, random_key(0))
    assert "stablehlo.while" in module
    assert "8192x8192" not in module and "8192x4099" not in module
    assert "xf64" not in module and "<f64" not in module
