"""Large float32 products go to oneDNN on AMD's processors. Here they do on any."""

import pytest
import torch

from plait.backends.interpreter import Frame
from plait.backends.torch import linear as products
from plait.backends.torch.compiling import compiled


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "_mkl_holds_back", lambda: True)
    monkeypatch.setattr(products, "_LEAST_MULTIPLICATIONS", 1)


def results(linear, dtype, shape, features, strided):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s) for s in (shape, (features, shape[-1]), (features,)))
    leaves = [each.to(dtype).requires_grad_() for each in (x, weight, bias)]
    given = [torch.stack([each, each], -1)[..., 0] for each in leaves] if strided else leaves
    y = linear(*given)
    upstream = torch.randn(features).to(dtype).expand_as(y) if strided else torch.randn(y.shape)
    return [y, *torch.autograd.grad(y, leaves, upstream.to(dtype))]


def assert_like_float64(linear, *case):
    exact = [x.float() for x in results(torch.nn.functional.linear, torch.float64, *case)]
    torch.testing.assert_close(results(linear, torch.float32, *case), exact)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("features", [1, 5, 24])
@pytest.mark.parametrize("shape", [(12,), (1, 12), (7, 1), (3, 5, 12), (2, 2, 3, 12)])
def test_values_and_gradients(shape, features, strided):
    assert_like_float64(products.linear, shape, features, strided)


@pytest.mark.slow
def test_compiling_keeps_the_gradients():
    run = compiled(lambda frame, *tensors: (products.linear(*tensors),))
    assert_like_float64(lambda *given: run(Frame({}, "cpu"), *given)[0], (3, 5, 12), 24, False)
