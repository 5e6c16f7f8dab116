import numpy as np
import pytest
from scipy import ndimage

from plait import call
from tests.ops.catalogue.research.oracles import close, refuses

U = np.random.default_rng(0).normal(size=(2, 1, 3, 6))
MODES = {"periodic": "wrap", "zero": "constant", "edge": "nearest"}


def wave(points):
    h = 2 * np.pi / points
    return np.sin(3 * h * np.arange(points)), h


@pytest.mark.parametrize("boundary", MODES)
def test_stencils_match_scipy_at_every_boundary(boundary):
    def correlate(weights, axis):
        return ndimage.correlate1d(U, weights, axis, mode=MODES[boundary])

    expected = [ndimage.laplace(u, mode=MODES[boundary]) for u in U]
    close(call("stencil.laplacian", U, ndim=3, boundary=boundary), expected)
    weights = np.array([-1, 16, -30, 16, -1]) / 12
    found = call("stencil.laplacian", U, ndim=3, order=4, spacing=[1, 0.5, 2], boundary=boundary)
    close(found, correlate(weights, 1) + correlate(weights, 2) * 4 + correlate(weights, 3) / 4)
    for op in ("stencil.grad1d", "stencil.divergence1d"):
        close(call(op, U, dim=2, h=0.25, boundary=boundary), correlate([-2, 0, 2], 2))


def test_a_sine_is_an_eigenfunction():
    u, h = wave(16)
    close(call("stencil.laplacian", u, h=h), -(2 - 2 * np.cos(3 * h)) / h**2 * u)
    factor = -(30 - 32 * np.cos(3 * h) + 2 * np.cos(6 * h)) / (12 * h**2)
    close(call("stencil.laplacian", u, h=h, order=4), factor * u)
    close(call("stencil.grad1d", u, h=h), np.cos(3 * h * np.arange(16)) * np.sin(3 * h) / h)


@pytest.mark.parametrize("order", [2, 4])
def test_halving_the_spacing_cuts_the_error_by_the_order(order):
    coarse, fine = (
        abs(call("stencil.laplacian", u, spacing=h, order=order) + 9 * u).max()
        for u, h in map(wave, (64, 128))
    )
    assert coarse / fine == pytest.approx(2**order, rel=0.01)


def test_the_gradient_is_numpys_and_minus_the_adjoint_of_the_divergence():
    u, flux = U
    gradient, divergence = call("stencil.grad1d", u), call("stencil.divergence1d", flux)
    close(gradient[..., 1:-1], np.gradient(u, axis=-1)[..., 1:-1])
    close(divergence.sum(), 0)
    close((gradient * flux).sum(), -(u * divergence).sum())


def test_empty_grids_and_bad_input():
    assert call("stencil.laplacian", np.zeros((2, 0))).shape == (2, 0)
    refuses("spacing: should be greater than 0", "stencil.grad1d", U, spacing=0)
    refuses("h: should be greater than 0", "stencil.laplacian", U, h=-1)
    refuses("spacing has 2 entries, but ndim is 1", "stencil.laplacian", U, spacing=[1, 1])
    refuses("fewer axes than ndim", "stencil.laplacian", np.ones(4), ndim=2)
    refuses("dim 4 is out of range", "stencil.grad1d", U, dim=4)
