"""Tokens, random tensors, diffusion and log-mel frames."""

import numpy as np
import pytest
from scipy import signal, stats

from plait import call
from plait.backends.call import trace_call
from plait.ops import tensor as T
from plait.ops.registry import find_op
from tests.backends.devices import on_every_backend
from tests.ops.catalogue.twins import close, normal, refused

LOGITS = np.float32(np.log([0.2, 0.5, 0.3]))


def test_greedy_choices():
    x = normal(50, 6).round()
    for name, config in [
        ("greedy", {}),
        ("top_k", {"k": 1}),
        ("top_k", {"temperature": 0}),
        ("top_p", {"p": 0}),
    ]:
        assert (call(f"sampling.{name}", x, **config) == x.argmax(1)).all()


@on_every_backend
@pytest.mark.parametrize(
    "name, config, expected",
    [
        ("top_k", {}, [0.2, 0.5, 0.3]),
        ("top_k", {"k": 2, "temperature": 0.5}, [0, 25 / 34, 9 / 34]),
        ("top_p", {"p": 0.7}, [0, 0.625, 0.375]),
        ("top_p", {"p": 0.8}, [0, 0.625, 0.375]),
        ("top_p", {"p": 0.6, "k": 2}, [0, 1, 0]),
    ],
)
def test_frequencies(backend, name, config, expected):
    graph, arrays, _ = trace_call(find_op(f"sampling.{name}"), [np.tile(LOGITS, (4000, 1))], config)
    counts, expected = np.bincount(backend.run(graph, arrays)[""], minlength=3), np.array(expected)
    assert (abs(counts - 4000 * expected) <= 4 * np.sqrt(4000 * expected * (1 - expected))).all()


def test_forbidden_tokens_and_broken_logits():
    logits = np.tile(np.float32([-np.inf, 1e4, 1e4, -1e4]), (200, 1))
    assert set(call("sampling.top_p", logits, p=1, temperature=1e-3)) == {1, 2}
    for name in ("greedy", "top_k", "top_p"):
        refused(f"sampling.{name}", [0, np.nan], match="NaN")
        refused(f"sampling.{name}", [-np.inf, -np.inf], match="all -inf")


def test_random_tensors():
    draws = call("random.normal", np.zeros((500, 9)), axes=1, shape=[4], mean=2, std=3)
    assert (
        draws.shape == (500, 4) and stats.kstest(draws.ravel(), stats.norm(2, 3).cdf).pvalue > 1e-3
    )
    draws = call("random.uniform", shape=[2000], low=-1, high=3)
    assert stats.kstest(draws, stats.uniform(-1, 4).cdf).pvalue > 1e-3


def test_noising_can_be_undone_with_the_velocity():
    x = normal(500, 4) + 3
    noisy, t, velocity = call("diffusion.noise", x)
    cos, sin = np.cos(t * np.pi / 2)[:, None], np.sin(t * np.pi / 2)[:, None]
    close(cos * noisy - sin * velocity, x)
    assert stats.kstest((sin * noisy + cos * velocity).ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(t, "uniform").pvalue > 1e-3


def test_the_exact_denoiser_of_a_gaussian_samples_that_gaussian():
    def denoiser(x, t, mean):
        cos, sin = T.cos(t * np.pi / 2), T.sin(t * np.pi / 2)
        data = mean + cos * 0.25 * (x - cos * mean) / (cos**2 * 0.25 + sin**2)
        return (cos * x - data) / sin

    noise = normal(5)
    samples = call("diffusion.sample", noise, 2.0, denoiser=denoiser, steps=500)
    # The steps are of first order, so the spread falls short by about 1 / steps of itself.
    np.testing.assert_allclose((samples - 2) / noise, 0.5, rtol=3 / 500)


def test_log_mel_matches_scipy_with_hand_made_filters():
    x, config = normal(2, 300), {"sample_rate": 8000, "n_fft": 64, "hop": 24, "n_mels": 5}
    bins, _, spectrum = signal.stft(x, 8000, "hann", 64, 40, boundary=None, padded=False)
    mels = np.linspace(*(2595 * np.log10(1 + f / 700) for f in (100, 3000)), 7)
    edges = 700 * (10 ** (mels[:, None] / 2595) - 1)
    rising, falling = (
        (bins - edges[:-2]) / np.diff(edges, axis=0)[:-1],
        (edges[2:] - bins) / np.diff(edges, axis=0)[1:],
    )
    expected = np.log(np.minimum(rising, falling).clip(0) @ abs(32 * spectrum) ** 2)
    close(call("audio.log_mel", x, f_min=100, f_max=3000, **config), expected)
    close(call("audio.log_mel", np.zeros(64), **config), np.full((5, 1), np.log(1e-10)))
    refused("audio.log_mel", np.zeros(63), match="less than one frame", **config)
    refused("audio.log_mel", x, match="lower n_mels", **config | {"n_mels": 60})
