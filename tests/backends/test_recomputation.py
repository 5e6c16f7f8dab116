"""Activation checkpointing changes the memory and nothing else."""

import numpy as np
import pytest

from plait.backends.choice import BackendChoice
from plait.backends.functional import random_key
from plait.backends.interface import Gradient
from plait.backends.selection import open_backend
from tests.backends.training import learner_for, stack, text, train


def learner(backend, recompute, p=0.0):
    backend = open_backend(BackendChoice(name=backend))
    return learner_for(backend, stack(p=p), "sgd", lr=0.1, options={"recompute": recompute})


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_recomputed_layer_drops_the_same_units_again(backend):
    plain, frugal = (learner(backend, recompute, p=0.5) for recompute in (False, True))
    batches = [text(seed) for seed in range(3)]
    np.testing.assert_allclose(train(frugal, batches), train(plain, batches), rtol=1e-6)
    for name, weight in plain.snapshot().items():
        np.testing.assert_allclose(frugal.snapshot()[name], weight, atol=1e-6)


def test_pytorch_keeps_less_for_the_backward_pass():
    from torch.autograd.graph import saved_tensors_hooks

    def kept(recompute):
        sizes = []
        with saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            learner("cpu", recompute).forward(text(0), 0)
        return sum(sizes)

    assert kept(True) < 0.6 * kept(False)


def test_jax_computes_each_layers_two_products_twice():
    import jax

    backend, model = open_backend(BackendChoice(name="xla")), stack()

    def products(recompute):
        pure = backend.pure(
            backend.traits.lower(model), Gradient("loss.sum", model.trainable, recompute)
        )
        with backend.settings():
            traced = jax.make_jaxpr(pure)(model.initial_arrays(0) | text(0), random_key(0))
        return str(traced).count("= dot_general")

    assert products(True) - products(False) == 2  # One scan stands for both layers.
