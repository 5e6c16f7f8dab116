"""Experts in bfloat16, which PyTorch multiplies with `grouped_mm`."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from plait.backends.parity import differences
from plait.backends.torch.primitives import PRIMITIVES
from plait.errors import InputError
from tests.backends.devices import CPU, TORCH_DEVICE
from tests.backends.training import learner_for, text, train
from tests.templates import model_of

grouped_matmul = PRIMITIVES["grouped_matmul"]


@pytest.mark.parametrize("groups", [[0, 0, 0, 2, 3], [1], [3, 3], []])
def test_each_row_meets_its_own_matrix(groups):
    torch.manual_seed(0)
    groups = torch.tensor(groups, dtype=torch.int64, device=TORCH_DEVICE)
    x, weights = (
        torch.randn(s, device=TORCH_DEVICE).bfloat16().requires_grad_()
        for s in [(len(groups), 8), (4, 16, 8)]
    )
    expected = (weights.double()[groups] @ x.double()[..., None])[..., 0]
    results = grouped_matmul(x, weights, groups), expected
    gradients = (torch.autograd.grad(y.sum(), (x, weights)) for y in results)
    for found, wanted in (results, *zip(*gradients, strict=True)):
        torch.testing.assert_close(found, wanted.bfloat16(), rtol=2**-7, atol=0)


def test_it_reads_nothing_back():
    with FakeTensorMode():  # Reading a fake tensor's values is an error.
        x, weights = (torch.empty(s).bfloat16().requires_grad_() for s in [(5, 8), (4, 16, 8)])
        grouped_matmul(x, weights, torch.zeros(5, dtype=torch.int64)).sum().backward()
    assert weights.grad.shape == weights.shape


def experts(precision="bf16", **settings):
    model = model_of("mixtral", layers=1, width=16, **settings)
    return model.graph(training=True, precision=precision)


def test_only_experts_that_the_kernel_takes_can_be_compiled():
    CPU.traits.refuse_unsupported(experts(), compiled=True)
    for graph in (experts("fp32"), experts(hidden=20)):
        with pytest.raises(InputError, match="cannot compile grouped_matmul"):
            CPU.traits.refuse_unsupported(graph, compiled=True)


@pytest.mark.long
def test_compiled_experts_train_as_eager_ones_do():
    def trained(compiled):
        learner = learner_for(CPU, experts(), "sgd", precision="bf16", compiled=compiled)
        batch = {**text(0), "mask": np.ones((4, 20), bool)}
        return {"figures": train(learner, [batch] * 2), **learner.snapshot()}

    assert not list(differences(trained(True), trained(False), 2**-7))
