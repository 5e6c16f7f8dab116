import numpy as np
import pytest

from plait.backends.call import call
from plait.backends.parity import differences, small_decoder
from plait.errors import InputError
from plait.ops.catalogue import objectives
from plait.ops.catalogue.projection import linear
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from tests.backends.devices import CPU, on_every_backend
from tests.backends.training import BATCH, classifier, labelled, learner_for, train

BATCHES = [labelled(seed) for seed in range(20)]
READOUT = {"readout": {"match": ["head", "**.bias"], "op": "train.optimizer.sgd", "lr": 0.5}}


def neurons(count):
    def model(x):
        return {"loss": objectives.mean(-(linear(x, out_features=count, bias=False) ** 2))}

    return trace(model, {"x": TensorType("float32", (BATCH, 4))}, training=True)


def test_one_step_adds_the_outer_product():
    w, x, y = np.ones((2, 3)), np.array([[1.0, 2, 3]]), np.array([[4.0, -5]])
    assert call("train.optimizer.hebbian", w, x, y, lr=0.1) == pytest.approx(w + 0.1 * y.T @ x)


@on_every_backend
@pytest.mark.parametrize("rule", ["hebb", "oja", "bcm"])
def test_twenty_updates_follow_the_definition_whatever_the_micro_batch(backend, rule):
    model = neurons(3)
    w, threshold = model.initial_arrays(0)["weight"].astype(np.float64), np.zeros(3)
    for batch in BATCHES:
        changes = []
        for x in batch["x"]:
            y = (w @ x)[:, None]
            terms = {"hebb": x, "oja": x - y * w, "bcm": (y - threshold[:, None]) * x}
            changes.append(y * terms[rule])
        threshold += (((batch["x"] @ w.T) ** 2).mean(0) - threshold) / 5
        w = 0.99 * w + 0.05 * np.mean(changes, 0)
        w *= np.minimum(1, 0.7 / np.linalg.norm(w, axis=1, keepdims=True))
    config = {"rule": rule, "lr": 0.05, "decay": 0.01, "max_norm": 0.7, "tau": 5}
    learner = learner_for(backend, model, "hebbian", **config)
    assert not train(learner, BATCHES, rows=6)[:, 2].any()
    assert not list(differences(learner.snapshot(), {"weight": w.astype(np.float32)}))


def test_oja_finds_the_top_eigenvector():
    x = labelled(0, rows=200)["x"] @ labelled(1, rows=4)["x"]
    learner = learner_for(CPU, neurons(1), "hebbian", rule="oja", lr=0.03)
    train(learner, [{"x": x}] * 300)
    top, found = np.linalg.eigh(x.T @ x)[1][:, -1], learner.snapshot()["weight"][0]
    assert found * np.sign(found @ top) == pytest.approx(top, abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_readout_can_learn_by_gradient_above_a_hebbian_layer(precision):
    model = classifier(precision)
    learner = learner_for(CPU, model, "hebbian", rule="oja", groups=READOUT, precision=precision)
    losses = train(learner, BATCHES)[:, 0]
    assert "up.weight" not in learner.update.differentiated
    assert (learner.snapshot()["up.weight"] != model.initial_arrays(0)["up.weight"]).all()
    assert losses[-5:].mean() < 0.85 * losses[:5].mean()


def test_what_hebbian_cannot_move_is_refused():
    with pytest.raises(InputError, match=r"up\.bias is not one"):
        learner_for(CPU, classifier(), "hebbian")
    rest = {"rest": {"match": ["embed", "norm", "**.bias"], "op": "train.optimizer.sgd"}}
    with pytest.raises(InputError, match="would take padding for activity"):
        learner_for(CPU, small_decoder(), "hebbian", groups=rest)
