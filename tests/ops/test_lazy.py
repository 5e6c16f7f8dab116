"""Arrays that are drawn on demand, and parameters that are held in half precision."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from plait.backends.parity import small_decoder
from plait.ops import Init, initial
from plait.ops.initial import Drawn
from plait.ops.narrowing import held_as_stored
from tests.pipelines.models.twins import backend_named

INITS = [Init(value=2), Init(std=0.5), Init(bound=0.1), Init(value=1, std=0.5, bound=0.1)]


@given(st.sampled_from(INITS), st.lists(st.integers(0, 6), max_size=3), st.data())
def test_any_slice_of_a_drawn_array_is_that_of_one_whole_draw(init, shape, data):
    rng = np.random.default_rng([3, *hashlib.sha256(b"w").digest()[:16]])
    whole = np.full(shape, init.value)
    whole += rng.normal(0, init.std, shape) if init.std else 0
    whole += rng.uniform(-init.bound, init.bound, shape) if init.bound else 0
    ends = (sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape)
    index = tuple(slice(*pair) for pair in ends)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(initial, "_CHUNK", 7)
        drawn = Drawn(tuple(shape), np.dtype("float32"), init, None, 3, "w")
        assert_array_equal(drawn[index], whole.astype("float32")[index], strict=True)


def test_numpy_still_draws_what_stored_seeds_stand_for():
    """An untrained model's folder has its seed in place of its weights."""
    drawn = Drawn((3,), np.dtype("float32"), INITS[-1], None, 0, "w")
    assert np.asarray(drawn).tolist() == pytest.approx([0.5618033, 1.4663292, 0.7125832], rel=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "xla", "metal"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_parameters_held_in_half_precision_give_the_same_results(backend, dtype):
    backend, graph = backend_named(backend), small_decoder()
    stored = {name: array.astype(dtype) for name, array in graph.initial_arrays(0).items()}
    tokens = np.random.default_rng(0).integers(7, size=(2, 5))
    inputs, narrow = {"tokens": tokens, "targets": tokens}, held_as_stored(graph, stored)
    held = backend.hold(narrow.variables, stored)
    assert all(held[name].nbytes == array.nbytes for name, array in stored.items())
    expected = backend.run(graph, {n: a.astype("float32") for n, a in stored.items()} | inputs)
    for name, found in backend.run(narrow, stored | inputs).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-6)
