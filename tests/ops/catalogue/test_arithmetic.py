"""Elementwise maths, reductions, softmax and products."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import linalg, special

from plait import call
from tests.ops.catalogue.twins import close, normal, refused, same_as

A, B, POSITIVE = normal(3, 4), normal(4), np.exp(normal(3, 4))
TIED = np.array([[0.0, 2, 2], [-1, 0, -1]])


@pytest.mark.parametrize(
    "name, oracle, twin, inputs",
    [
        ("add", np.add, torch.add, (A, B)),
        ("sub", np.subtract, torch.sub, (A, B)),
        ("mul", np.multiply, torch.mul, (A, B)),
        ("div", np.divide, torch.div, (A, B)),
        ("pow", np.power, torch.pow, (POSITIVE, B)),
        ("max", np.maximum, torch.maximum, (TIED, TIED[0])),
        ("min", np.minimum, torch.minimum, (TIED, TIED[0])),
        ("abs", np.abs, torch.abs, (TIED,)),
        ("neg", np.negative, torch.neg, (A,)),
        ("sign", np.sign, torch.sign, (TIED,)),
        ("sqrt", np.sqrt, torch.sqrt, (POSITIVE,)),
        ("exp", np.exp, torch.exp, (A,)),
        ("expm1", np.expm1, torch.expm1, (A,)),
        ("log", np.log, torch.log, (POSITIVE,)),
        ("log1p", np.log1p, torch.log1p, (POSITIVE,)),
        ("sin", np.sin, torch.sin, (A,)),
        ("cos", np.cos, torch.cos, (A,)),
        ("cumsum", partial(np.cumsum, axis=-1), partial(torch.cumsum, dim=-1), (A,)),
        ("dot", partial(np.einsum, "...d,...d"), torch.linalg.vecdot, (A, B)),
        ("outer", np.outer, torch.outer, (A[:, 0], B)),
        ("matmul", np.matmul, torch.matmul, (normal(2, 3, 4), normal(4, 2))),
        ("matmul", np.matmul, torch.matmul, (A, B)),
        ("softmax", partial(special.softmax, axis=-1), partial(torch.softmax, dim=-1), (A,)),
        ("log_softmax", partial(special.log_softmax, axis=-1), lambda x: x.log_softmax(-1), (A,)),
        ("logsumexp", partial(special.logsumexp, axis=-1), lambda x: x.logsumexp(-1), (A,)),
        ("inv_sqrt_dim_scale", lambda x: x / 8, lambda x: x / 8, (normal(2, 64),)),
    ],
)
def test_matches_numpy_and_pytorch(name, oracle, twin, inputs):
    close(call(f"math.{name}", *inputs), oracle(*inputs))
    same_as(twin, f"math.{name}", *inputs, vary=["B"])


@pytest.mark.parametrize("name", ["equal", "less", "logical_and", "logical_or", "logical_not"])
def test_comparisons_and_logic(name):
    inputs = (TIED, TIED[0])[: getattr(np, name).nin]
    np.testing.assert_array_equal(
        call(f"math.{name}", *inputs), getattr(np, name)(*inputs), strict=True
    )


def test_selection():
    same_as(torch.where, "math.where", A > 0, A, B)
    same_as(lambda x: x.clamp(-1, 0.5), "math.clamp", A, min=-1, max=0.5)


def test_integers_divide_truly():
    close(call("math.div", [1, 7], [2, 2]), [0.5, 3.5])


@pytest.mark.parametrize("name", ["expm1", "log1p"])
def test_accurate_near_zero(name):
    assert call(f"math.{name}", np.float32([1e-10]))[0] == pytest.approx(1e-10, rel=1e-6, abs=0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_large_logits(name):
    x = np.float32([[1e4, -1e4], [-1e4, -1e4], [-np.inf, 0]])
    close(call(f"math.{name}", x, dim=0), getattr(special, name)(x, axis=0), 1e-5)
    close(call(f"math.{name}", x[:, :0]), getattr(torch, name)(torch.tensor(x[:, :0]), -1))


def test_axpy_and_an_explicit_size():
    close(call("math.axpy", A[0], B, alpha=2.5), linalg.blas.daxpy(A[0], B.copy(), a=2.5))
    close(call("math.inv_sqrt_dim_scale", A, size=64), A / 8)


def test_affine():
    x, a, b = normal(2, 3, 4), normal(3), normal(3, seed=1)
    config = {"axis": 1, "activation": "relu"}
    same_as(lambda x, a, b: (a[:, None] * x + b[:, None]).relu(), "math.affine", x, a, b, **config)
    y = call("math.affine", np.int8([[100], [-100], [127]]), [2], [-150], out_scale=1)
    np.testing.assert_array_equal(y, np.int8([[50], [-128], [104]]), strict=True)
    refused("math.affine", x, a, b, match=r"a must be \[4\]")
    refused("math.affine", x, a, b, axis=1, activation="gelu", match="activation")


def test_dot_does_not_broadcast_its_axis():
    refused("math.dot", A, np.ones(1), match=r"b must be \[4\]")


def test_dropout():
    x = np.exp(normal(10_000))
    y = call("math.dropout", x, p=0.3, training=True)
    assert abs((y == 0).mean() - 0.3) < 4 * np.sqrt(0.3 * 0.7 / x.size)
    close(y[y != 0], x[y != 0] / 0.7)
    close(call("math.dropout", x, p=0.3), x)
    assert not call("math.dropout", x, p=1, training=True).any()


@pytest.mark.parametrize(
    "name, oracle, twin",
    [
        ("sum", np.sum, torch.sum),
        ("mean", np.mean, torch.mean),
        ("prod", np.prod, torch.prod),
        ("min", np.min, torch.amin),
        ("max", np.max, torch.amax),
        ("l1_norm", lambda x, **k: abs(x).sum(**k), lambda x, dim: x.abs().sum(dim)),
    ],
)
def test_reductions(name, oracle, twin):
    id, x = f"reduce.{name}", normal(2, 3, 4)
    close(call(id, x), oracle(x))
    close(call(id, x, dim=[0, -1], keepdim=True), oracle(x, axis=(0, -1), keepdims=True))
    same_as(lambda x: twin(x, 1), id, TIED, vary=["BL"], dim=1)
    refused(id, x, dim=3, match="dim 3 is out of range")


def test_reductions_of_nothing():
    assert (call("reduce.sum", []), call("reduce.prod", [])) == (0, 1)
    refused("reduce.max", [], match="empty axis")


def test_argmax_takes_the_first():
    assert call("reduce.argmax", TIED).tolist() == [1, 1]
