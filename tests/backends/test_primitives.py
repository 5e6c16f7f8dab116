import importlib

import numpy as np
import pytest

from plait.backends.parity import differences, disagreements, distance
from plait.errors import CheckError, InputError
from plait.ops import tensor as T
from plait.ops.graph import nodes
from plait.ops.primitives.declaration import PRIMITIVES
from plait.ops.registry import all_ops
from tests.backends.corners import CORNERS, case, floats, normal
from tests.backends.devices import CPU, on_every_backend, on_other_backends


@pytest.mark.parametrize("framework", ["torch", "jax", "mlx"])
def test_every_primitive_is_lowered(framework):
    pytest.importorskip(framework)
    all_ops()
    lowerings = importlib.import_module(f"plait.backends.{framework}.primitives").PRIMITIVES
    assert lowerings.keys() == PRIMITIVES.keys()


def test_the_corners_use_every_primitive():
    all_ops()
    used = {node.operation.name for corner in CORNERS for node in nodes(corner.graph.body)}
    assert not PRIMITIVES.keys() - used, "add a case for each to corners.py"


@on_other_backends
@pytest.mark.parametrize("corner", CORNERS, ids=lambda corner: corner.name)
def test_primitives_agree_at_the_corners(corner, backend):
    assert not disagreements(corner, backend, CPU)


@on_every_backend
def test_draws_have_the_right_moments_and_are_fresh_everywhere(backend):
    def draw(_):
        _, (looped,) = T.scan(lambda c, x: (c, [T.uniform((4000,))]), [T.constant(0)], length=2)
        _, last = T.while_loop(
            lambda c: c[0] < 2,
            lambda c: [c[0] + 1, T.uniform((4000,)) - c[1]],
            [T.constant(0), T.full((4000,), 0.0)],
        )
        return T.stack([T.uniform((4000,)), *T.split(looped.reshape(-1), (4000, 4000)), last,
                        T.uniform((4000,)), T.normal((4000,))])  # fmt: skip

    draws = case("draws", draw, 0, differentiable=False).observe(backend)["output"]
    assert draws.mean(1) == pytest.approx([0.5, 0.5, 0.5, 0, 0.5, 0], abs=0.05)
    assert draws.var(1) == pytest.approx([1 / 12, 1 / 12, 1 / 12, 1 / 6, 1 / 12, 1], rel=0.08)
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.06


@on_every_backend
def test_a_recomputed_step_draws_the_same_numbers_in_the_backward_pass(backend):
    def total(x):
        def step(carry, _):
            return [carry[0] + x * T.uniform(x.shape)], []

        return T.scan(step, [x * 0], length=3, recompute=True)[0][0].sum()

    found = case("recompute", total, floats(1.0)).observe(backend)
    weight = case("weight", lambda x: x.sum(), floats(1.0)).observe(backend)["gradient of x0"]
    assert found["gradient of x0"] == pytest.approx(found["output"] * weight)


@on_every_backend
def test_a_failed_check_is_raised_with_its_details(backend):
    lookup = case("check", lambda x, i: T.take(x, T.checked_index(i, 3, "ids")), normal(3), [1, 3])
    with pytest.raises(CheckError, match="ids must lie between 0 and 2"):
        lookup.observe(backend)


@on_every_backend
def test_a_singular_system_gives_values_that_are_not_finite(backend):
    singular = case("singular", T.solve, floats([1, 2], [2, 4]), floats([1], [0]))
    assert not np.isfinite(singular.observe(backend)["output"]).all()


@on_every_backend
def test_doubles_are_exact_or_refused(backend):
    x = np.array([0.1, 1 + 1e-12])
    doubles = case("doubles", lambda x: T.exp(x) + 0.1, x, precision="fp64")
    if "float64" in backend.traits.missing_dtypes:
        with pytest.raises(InputError, match="has no float64"):
            doubles.observe(backend)
    else:
        assert distance(doubles.observe(backend)["output"], np.exp(x) + 0.1) < 1e-15


@pytest.mark.parametrize(
    "wrong", [floats(1, 2.001), floats(1, np.nan), floats(1, np.inf), floats([1, 2]), np.ones(2)]
)
def test_the_comparison_notices_a_wrong_array(wrong):
    assert list(differences({"x": wrong}, {"x": floats(1, 2)}))
