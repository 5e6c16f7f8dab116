from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats

from plait import call
from tests.ops.catalogue.twins import close, normal, refused, same_as

SMOOTH = 3 * normal(3, 8)
WITH_KINKS = np.concatenate([SMOOTH.ravel(), [0, 0.5, -0.5, 1, -1, 2, 3, -3, 25, -25]])

TWINS = [
    ("relu", {}, F.relu),
    ("leaky_relu", {}, F.leaky_relu),
    ("leaky_relu", {"alpha": 1}, lambda x: x),
    ("prelu", {}, F.prelu),
    ("rrelu", {}, F.rrelu),
    ("elu", {"alpha": 0.7}, partial(F.elu, alpha=0.7)),
    ("celu", {"alpha": 0.5}, partial(F.celu, alpha=0.5)),
    ("selu", {}, F.selu),
    ("sigmoid", {}, torch.sigmoid),
    ("log_sigmoid", {}, F.logsigmoid),
    ("tanh", {}, torch.tanh),
    ("silu", {}, F.silu),
    ("swish", {"beta": 2}, lambda x: F.silu(2 * x) / 2),
    ("gelu", {}, F.gelu),
    ("gelu", {"approximate": "tanh"}, partial(F.gelu, approximate="tanh")),
    ("quick_gelu", {}, lambda x: x * torch.sigmoid(1.702 * x)),
    ("hard_gelu", {}, lambda x: x * F.relu6(1.702 * x + 3) / 6),
    ("hard_gelu", {"scale": 1}, F.hardswish),
    ("softplus", {}, F.softplus),
    ("softplus", {"beta": 2, "threshold": 2}, partial(F.softplus, beta=2, threshold=2)),
    ("mish", {}, F.mish),
    ("softsign", {}, F.softsign),
    # F.hardsigmoid's own slope is 1/6 rounded to float32, even in float64.
    ("hard_sigmoid", {}, lambda x: F.relu6(x + 3) / 6),
    ("hard_swish", {}, F.hardswish),
    ("hard_tanh", {"max": 2}, partial(F.hardtanh, max_val=2.0)),
    ("tanh_shrink", {}, F.tanhshrink),
    ("hard_shrink", {}, F.hardshrink),
    ("soft_shrink", {}, F.softshrink),
    ("threshold", {}, F.relu),
    ("threshold", {"threshold": 1, "value": -2}, lambda x: F.threshold(x, 1, -2)),
    ("snake", {"alpha": 2, "beta": 3}, lambda x: x + torch.sin(2 * x) ** 2 / 3),
    ("snake", {"alpha": 0}, lambda x: x),
]


@pytest.mark.parametrize("name, config, twin", TWINS)
def test_matches_pytorch_at_kinks_too(name, config, twin):
    same_as(twin, f"activation.{name}", WITH_KINKS, vary=["B"], **config)


@pytest.mark.parametrize("name, config", [row[:2] for row in TWINS])
def test_stays_finite_at_extremes_and_hides_no_nan(name, config):
    y = call(f"activation.{name}", np.float32([1e4, -1e4, np.nan]), **config)
    assert np.isfinite(y[:2]).all() and np.isnan(y[2])
    assert call(f"activation.{name}", np.zeros((0, 2)), **config).shape == (0, 2)


@pytest.mark.parametrize(
    "name, formula",
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("sigmoid", special.expit),
        ("log_sigmoid", special.log_expit),
        ("tanh", np.tanh),
        ("swish", lambda x: x * special.expit(x)),
        ("gelu", lambda x: x * stats.norm.cdf(x)),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("hard_sigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    ],
)
def test_matches_scipy(name, formula):
    x = np.append(SMOOTH, [1000, -1000])
    close(call(f"activation.{name}", x), formula(x))


def test_approximations_of_gelu_are_as_near_as_promised():
    x = np.linspace(-8, 8, 2001)
    exact = x * stats.norm.cdf(x)
    assert abs(call("activation.gelu", x, approximate="tanh") - exact).max() < 5e-4
    assert abs(call("activation.quick_gelu", x) - exact).max() < 0.021


def test_selu_keeps_a_standard_normal_standard():
    y = call("activation.selu", stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000))
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=1e-4)


def test_rrelu_draws_uniform_slopes_in_training():
    slopes = -call("activation.rrelu", -np.ones(2000), training=True)
    assert slopes.min() >= 1 / 8 and slopes.max() <= 1 / 3
    assert stats.kstest(slopes, stats.uniform(1 / 8, 1 / 3 - 1 / 8).cdf).pvalue > 1e-3


def test_learned_coefficients_follow_their_axis():
    x = normal(2, 3, 4)
    same_as(F.prelu, "activation.prelu", x, num_slopes=3)
    close(call("activation.prelu", x, init=0.1), call("activation.leaky_relu", x, alpha=0.1))

    def snake(x, alpha, beta=None):
        return x + torch.sin(alpha * x) ** 2 / (alpha if beta is None else beta)

    same_as(snake, "activation.snake", x, learn=True, channels=4, dim=-1)
    same_as(snake, "activation.snake", x, learn=True, channels=4, dim=-1, beta=2)
    refused("activation.prelu", x, num_slopes=4, match=r"weight must be \[3\]")
    refused("activation.snake", x, beta=0, match="beta may be 0 only")


@pytest.mark.parametrize(
    "name, gate_first, activation",
    [
        ("glu", False, torch.sigmoid),
        ("geglu", False, F.gelu),
        ("reglu", False, F.relu),
        ("swiglu", True, F.silu),
        ("siglu", True, torch.sigmoid),
        ("seglu", True, F.selu),
        ("linglu", True, lambda x: x),
    ],
)
def test_gated_units_in_both_forms(name, gate_first, activation):
    id, gate, up = f"activation.{name}", normal(3, 4), normal(3, 4, seed=1)
    same_as(lambda gate, up: activation(gate) * up, id, gate, up, vary=["B", "B"])
    halves = [gate, up] if gate_first else [up, gate]
    close(call(id, np.hstack(halves)), call(id, gate, up))
    if name != "linglu":
        other = "second" if gate_first else "first"
        close(call(id, np.hstack(halves[::-1]), gate_half=other), call(id, gate, up))
    refused(id, normal(2, 5), match="5 cannot be cut in half")


def test_glu_packs_as_pytorch_does():
    same_as(F.glu, "activation.glu", SMOOTH)
