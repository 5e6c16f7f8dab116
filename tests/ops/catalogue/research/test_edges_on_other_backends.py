"""Empty and refused inputs, where frameworks are apt to differ or to raise their own errors."""

import numpy as np
import pytest

from plait import call
from tests.backends.devices import host
from tests.ops.catalogue.research.oracles import refuses

ONES = np.ones((4, 1), np.float32)
LOOP = np.float32([[0, 1], [1, 0]])


@pytest.fixture(params=["xla", "metal"])
def on(request):
    host(request.param)
    return {"backend": request.param, "device": "cpu"}


def test_no_events(on):
    assert (
        call("hawkes.log_likelihood", np.float32([[], []]), 4, 0.5, 1, 2, **on).tolist() == [-2] * 2
    )


def test_singular_systems_and_explosions_are_plaits_own_errors(on):
    refuses("singular", "causal.backdoor_adjustment", ONES[:, 0], ONES, ONES, mode="linear", **on)
    refuses("has a cycle", "causal.counterfactual", LOOP, LOOP, [False, False], 0, **on)
    refuses("positive definite", "markov_blanket.flow_active", LOOP, LOOP[0], LOOP, [0, 2], **on)
    refuses("beta is 3\\. ", "hawkes.simulate", 1, 3, 1, horizon=100, max_events=20, **on)
