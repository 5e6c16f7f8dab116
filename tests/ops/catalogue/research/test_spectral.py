import numpy as np
import pytest

from plait import call
from tests.ops.catalogue.research.oracles import close, refuses

RE, IM = np.random.default_rng(0).normal(size=(2, 13, 4))
Z = RE + 1j * IM


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("dim", [0, -1])
def test_transforms_match_numpy_and_undo_each_other(norm, dim):
    config = {"dim": dim, "norm": norm}
    spectrum = call("spectral.fft1d", Z, **config)
    close(spectrum, np.fft.fft(Z, axis=dim, norm=norm))
    close(call("spectral.ifft1d", spectrum, **config), Z)
    parts = call("spectral.fft1d", RE, IM, **config)
    close(parts, [spectrum.real, spectrum.imag])
    close(call("spectral.ifft1d", *parts, **config), [RE, IM])


def test_parsevals_identity_for_a_real_signal():
    re, im = call("spectral.fft1d", RE, dim=0)
    close((re**2 + im**2).sum(0) / 13, (RE**2).sum(0))


def test_bad_input():
    refuses("x and im must be real and of one shape", "spectral.fft1d", Z, IM)
    refuses("x is empty", "spectral.ifft1d", np.zeros((2, 0)))
