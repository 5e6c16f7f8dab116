"""One process with several devices. JAX fixes their number when it starts, so it is another."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from plait.backends.choice import BackendChoice
from plait.backends.parity import differences, disagreements
from plait.backends.selection import open_backend
from tests.backends.corners import CORNERS
from tests.backends.training import learner_for, text, train
from tests.templates import model_of

pytest.importorskip("jax")


@pytest.fixture(scope="module")
def on_four_devices():
    monkeypatch = pytest.MonkeyPatch()
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    monkeypatch.setenv("XLA_FLAGS", flags)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # It starts now, so that this process never opens JAX with these flags.
        pool.submit(int).result()
        monkeypatch.undo()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def trained(name, template, settings, rows):
    """The results, the devices' name, and the share of the variables that one of them holds."""
    backend = open_backend(BackendChoice(name=name))
    model = model_of(template, layers=3, width=8, heads=2, **{"vocab": 7, **settings})
    learner = learner_for(backend, model.graph(training=True), "sgd", lr=0.1, momentum=0.9)
    figures = train(
        learner, [text(seed) | {"mask": np.ones((4, 20), bool)} for seed in range(2)], rows
    )
    arrays = learner.arrays.values()
    parts = (x.addressable_data(0) if name == "xla" else x for x in arrays)
    share = sum(x.nbytes for x in parts) / sum(x.nbytes for x in arrays)
    return {"figures": figures, **learner.snapshot()}, backend.device, share


@pytest.mark.parametrize(
    "job",
    [
        ("gpt", {}, None),
        pytest.param(("llama", {"kv_heads": 1, "vocab": 4099}, 3), marks=pytest.mark.long),
        pytest.param(("mixtral", {"kv_heads": 1}, None), marks=pytest.mark.long),
    ],
)
def test_xla_divides_the_weights_among_its_devices_and_trains_as_on_one(on_four_devices, job):
    found, device, share = on_four_devices(trained, "xla", *job)
    assert device == "4 x cpu" and share < 0.3
    assert not list(differences(found, trained("cpu", *job)[0]))


def wrong_corners():
    xla, cpu = (open_backend(BackendChoice(name=name)) for name in ("xla", "cpu"))
    return [
        f"{case.name}: {problem}" for case in CORNERS for problem in disagreements(case, xla, cpu)
    ]


@pytest.mark.long
def test_xla_primitives_agree_at_the_corners_when_their_inputs_are_divided(on_four_devices):
    assert not on_four_devices(wrong_corners)
