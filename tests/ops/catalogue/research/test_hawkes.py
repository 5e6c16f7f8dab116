"""That maximising the likelihood recovers planted parameters is tested with the experiment."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import integrate, stats

from plait import call
from plait.backends.call import trace_call
from plait.ops.graph import nodes
from plait.ops.registry import find_op
from tests.ops.catalogue.research.oracles import all_finite, close, gradients, refuses

MU = np.array([0.4, 0.7])
ALPHA = np.array([[0.5, 0.1], [0.9, 0.3]])
BETA = np.array([[1.5, 0.8], [2.5, 1.1]])
TIMES = np.array([0.0, 0.3, 1.1, 1.1, 1.1, 1.6, 2.9, 4.0])
MARKS = np.array([1, 0, 0, 1, 1, 0, 1, 0])
NO_EVENTS = np.zeros(0)


def rates(at, times=TIMES, marks=MARKS, beta=BETA):
    beta, total = np.broadcast_to(beta, ALPHA.shape), MU.copy()
    for time, mark in zip(times, marks, strict=True):
        if time < at:
            total += ALPHA[:, mark] * np.exp(-beta[:, mark] * (at - time))
    return total


def test_intensity_is_the_double_loop():
    query = np.array([0, 0.2, 1.1, 3, 9])
    found = call("hawkes.intensity", TIMES, query, MU, ALPHA, BETA, MARKS)
    close(found, [rates(at) for at in query])
    close(call("hawkes.intensity", NO_EVENTS, query, MU, ALPHA, BETA), np.tile(MU, (5, 1)))


def test_the_rate_jumps_by_alpha_just_after_an_event():
    before, after = call("hawkes.intensity", TIMES, [1.6, 1.6 + 1e-13], MU, ALPHA, BETA, MARKS)
    close(after - before, ALPHA[:, 0])


def test_kernel_rows_add_up_to_the_intensity():
    matrix = call("hawkes.kernel_matrix", TIMES, ALPHA, BETA, MARKS)
    close(MU[MARKS] + matrix.sum(1), [rates(t)[m] for t, m in zip(TIMES, MARKS, strict=True)])
    close(matrix[5, 3], ALPHA[0, 1] * np.exp(-BETA[0, 1] * 0.5))


def test_gradients_are_finite_across_long_gaps():
    times, mu, alpha, beta = (np.float32(x) for x in ([1, 1e4, 2e4], MU, ALPHA, BETA))
    assert all_finite(gradients("hawkes.kernel_matrix", times, alpha, beta))
    assert all_finite(gradients("hawkes.intensity", times, times + 1, mu, alpha, beta))
    assert all_finite(gradients("hawkes.log_likelihood", times, 3e4, mu, alpha, beta))


@pytest.mark.parametrize("beta", [BETA, 1.3])
def test_the_likelihood_is_the_quadratic_sum_less_the_integral(beta):
    at_events = sum(np.log(rates(t, beta=beta)[m]) for t, m in zip(TIMES, MARKS, strict=True))
    integral, _ = integrate.quad(lambda t: rates(t, beta=beta).sum(), 0, 5, points=TIMES)
    close(call("hawkes.log_likelihood", TIMES, 5, MU, ALPHA, beta, MARKS), at_events - integral)


def test_the_likelihood_without_excitation_or_events():
    close(call("hawkes.log_likelihood", TIMES, 5, 0.6, 0, 1), 8 * np.log(0.6) - 3)
    close(call("hawkes.log_likelihood", NO_EVENTS, 5, MU, ALPHA, BETA), -5 * MU.sum())


def test_padding_may_stand_anywhere_and_hold_anything():
    mask = np.array([[1] * 8, [0, 1, 1, 0, 1, 1, 0, 0], [0] * 8], bool)
    times, marks = np.where(mask, TIMES, np.nan), np.where(mask, MARKS, -1)
    horizons = np.array([5, 6, 7.0])
    padded = times, horizons, MU, ALPHA, BETA, marks, mask
    alone = [
        call("hawkes.log_likelihood", TIMES[m], horizon, MU, ALPHA, BETA, MARKS[m])
        for m, horizon in zip(mask, horizons, strict=True)
    ]
    close(call("hawkes.log_likelihood", *padded), alone)
    assert all_finite(gradients("hawkes.log_likelihood", *padded))
    found = call("hawkes.intensity", times, [3.0], *padded[2:])
    close(found[:, 0], [rates(3, TIMES[m], MARKS[m]) for m in mask])
    whole = call("hawkes.kernel_matrix", TIMES, ALPHA, BETA, MARKS)
    close(call("hawkes.kernel_matrix", times, *padded[3:]), whole * mask[:, None] * mask[..., None])


def test_the_likelihood_is_one_loop_with_nothing_quadratic():
    def sizes(count):
        graph, *_ = trace_call(find_op("hawkes.log_likelihood"), (np.ones(count), 2, 1, 1, 1), {})
        return [value.type.size for node in nodes(graph.body) for value in node.outputs]

    assert len(sizes(10)) == len(sizes(1000))
    assert max(sizes(1000)) == 1001


@pytest.mark.parametrize(
    ("backend", "process"),
    [("cpu", (MU, ALPHA, BETA)), ("cpu", (1, 1, 2)), ("xla", (MU, ALPHA, BETA))],
)
def test_simulation_has_the_right_rates_and_exponential_residuals(backend, process):
    pytest.importorskip({"cpu": "torch", "xla": "jax"}[backend])
    mu, alpha, beta = np.atleast_1d(process[0]), *map(np.atleast_2d, process[1:])
    config = {"horizon": 120, "batch": 100, "max_events": 800, "backend": backend}
    times, marks, mask = call("hawkes.simulate", *process, **config)
    assert times.max() <= 120 and not times[~mask].any()
    late = mask & (times > 20)  # By then the empty start is forgotten.
    for mark, rate in enumerate(np.linalg.solve(np.eye(len(mu)) - alpha / beta, mu)):
        counts = (late & (marks == mark)).sum(1)
        assert abs(counts.mean() - 100 * rate) < 4 * stats.sem(counts)

    # The first 100 events only: the horizon cuts off long waits more often than short ones.
    assert mask[:, :100].all()
    t, m = times[:, :100].astype(float), marks[:, :100]
    delay = np.maximum(t[:, :, None] - t[:, None, :], 0)[..., None]
    offspring = (alpha / beta).T[m][:, None] * -np.expm1(-beta.T[m][:, None] * delay)
    integrated = mu.sum() * t + offspring.sum((2, 3))
    assert stats.kstest(np.diff(integrated, prepend=0).ravel(), "expon").pvalue > 1e-3


def test_a_simulation_follows_its_seed_and_may_fill_its_limit():
    def simulate(**config):
        return call("hawkes.simulate", 1, 0.5, 1, horizon=50, **config).times[0]

    times = simulate()
    count = np.count_nonzero(times)
    assert np.array_equal(simulate(max_events=count), times[:count])
    assert not np.array_equal(simulate(seed=1), times)
    refuses("max_events", "hawkes.simulate", 1, 0.5, 1, horizon=50, max_events=count - 1)


@pytest.mark.parametrize(
    ("alpha", "radius"), [([[0, 4], [1, 0]], "2"), ([[1, 0.5], [1, 1]], "1.707")]
)
def test_an_explosion_reports_the_spectral_radius(alpha, radius):
    message = f"spectral radius of alpha / beta is {radius}\\. "
    refuses(message, "hawkes.simulate", MU, alpha, 1, horizon=1e3, max_events=200)


def test_bad_input():
    op = "hawkes.log_likelihood"
    refuses("times must be finite and sorted", op, [2.0, 1.0], 5, 1, 1, 1)
    refuses("times must be finite and sorted", op, [2.0, 0, 1], 5, 1, 1, 1, mask=[1, 0, 1])
    refuses("times must lie between 0 and the horizon", op, [2.0], 1, 1, 1, 1)
    refuses("marks must lie between 0 and 1", op, [2.0], 5, MU, ALPHA, 1, [2])
    refuses(r"marks must be \[..., n\] with n = 1", op, [2.0], 5, MU, ALPHA, 1, [0, 1])
    refuses(r"mu must be \[K\] with K = 2", op, [2.0], 5, 1, ALPHA, 1)
    for name, process in {"mu": (-1, 1, 1), "alpha": (1, -1, 1), "beta": (1, 1, 0)}.items():
        refuses(f"{name} must be finite", op, [2.0], 5, *process)
        refuses(f"{name} must be finite", "hawkes.simulate", *process, horizon=5)


class TestAttention:
    qkv = tuple(np.random.default_rng(0).normal(size=(3, 2, 2, 5, 4)))
    times = np.random.default_rng(1).uniform(size=(2, 5)).cumsum(1)

    def attend(self, times, **config):
        return call("block.hawkes.attention", *self.qkv, times, **config)

    def with_bias(self, bias):
        bias = np.where(np.tri(5, dtype=bool), bias, -np.inf)
        return F.scaled_dot_product_attention(*map(torch.tensor, (*self.qkv, bias))).numpy()

    def test_it_equals_its_expansion_with_parameters_for_each_head(self):
        learned = {"mu": np.log(MU), "alpha": np.log(ALPHA[0]), "beta": np.log(BETA[0])}
        mu, alpha, beta = (np.exp(x)[:, None, None] for x in learned.values())
        delay = self.times[:, None, :, None] - self.times[:, None, None, :]
        expected = self.with_bias(np.log(mu + alpha * np.exp(-beta * delay)))
        close(self.attend(self.times, parameters=learned), expected)

    def test_its_limits_are_causal_attention_and_alibi(self):
        close(self.attend(self.times, alpha=1e-20), self.with_bias(0.0))
        steps = np.arange(5.0)
        alibi = self.with_bias(-0.5 * (steps[:, None] - steps))
        close(self.attend(np.tile(steps, (2, 1)), mu=1e-20, beta=0.5), alibi)

    def test_only_differences_of_time_matter(self):
        close(self.attend(self.times + 100), self.attend(self.times))
        assert all_finite(gradients("block.hawkes.attention", *self.qkv, self.times * 1e4))

    def test_padding_is_not_attended_to(self):
        mask = np.tile(np.arange(5) > 0, (2, 1))
        rest = call("block.hawkes.attention", *(x[:, :, 1:] for x in self.qkv), self.times[:, 1:])
        close(self.attend(self.times, mask=mask)[:, :, 1:], rest)
