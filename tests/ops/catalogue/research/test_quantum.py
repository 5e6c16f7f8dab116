import numpy as np
import pytest

from plait import call
from tests.ops.catalogue.research.oracles import all_finite, close, gradients, refuses

H = 0.01
X = np.arange(-300, 301) * H
UNITS = {"hbar": 0.7, "mass": 1.9, "h": H}


def test_the_potential_of_a_gaussian():
    found = call("quantum.potential", np.exp(-(X**2) / (2 * 1.3)), order=4, **UNITS)
    expected = 0.7**2 / (2 * 1.9) * (1 / (2 * 1.3) - X**2 / (4 * 1.3**2))
    close(found[2:-2], expected[2:-2], atol=1e-8)  # The stencil's own error, of order h^4.


def test_the_oscillators_ground_state_has_a_flat_total_energy():
    omega, radius = 0.5, X[::4] ** 2 + X[::4, None] ** 2
    density = np.exp(-1.9 * omega * radius / 0.7)
    found = call("quantum.potential", density, ndim=2, order=4, **UNITS | {"h": 4 * H})
    total = (found + 1.9 * omega**2 * radius / 2)[25:-25, 25:-25]
    close(total, np.full_like(total, 2 * 0.7 * omega / 2), atol=1e-5)


def test_an_empty_region_is_floored_and_a_negative_one_refused():
    close(call("quantum.potential", np.zeros(4)), np.zeros(4))
    assert all_finite(gradients("quantum.potential", np.float32([0, 0, 1, 0])))
    refuses("density must be finite and not negative", "quantum.potential", X)


@pytest.mark.parametrize("k", [2, -300, 314])
def test_a_plane_wave_moves_at_its_group_velocity(k):
    wave = np.exp(1j * k * X)
    for given, wrap in ((wave, True), (np.angle(wave), True), (k * X, False)):
        found = call("quantum.bohmian_velocity", given, wrap=wrap, **UNITS)
        close(found[1:-1], np.full(599, 0.7 * k / 1.9))


def test_a_jump_of_pi_either_way_counts_as_plus_pi():
    found = call("quantum.bohmian_velocity", np.array([0, np.pi, 0]), boundary="edge")
    close(found, [np.pi / 2, np.pi, np.pi / 2])


def test_a_travelling_density_conserves_probability_to_second_order():
    def residual(points):
        x = np.arange(points) * 2 * np.pi / points
        given = 2 + np.sin(x), 1.5, -1.5 * np.cos(x)
        return abs(call("quantum.madelung_continuity", *given, h=x[1])).max()

    assert residual(32) / residual(64) == pytest.approx(4, rel=0.01)
    close(call("quantum.madelung_continuity", X**2, np.sin(X)).sum(), 0)
    refuses("velocity must be", "quantum.madelung_continuity", X, X[1:])
