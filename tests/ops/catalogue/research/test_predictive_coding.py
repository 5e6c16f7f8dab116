import numpy as np
import pytest
import torch

from plait import call
from plait.backends.call import trace_call
from plait.ops.registry import find_op
from tests.backends.devices import CPU
from tests.ops.catalogue.research.oracles import close, refuses

HIERARCHY = "block.predictive_coding.hierarchy"
RNG = np.random.default_rng(0)
X, R, TOP = RNG.normal(size=(2, 3, 5)), RNG.normal(size=(2, 3, 3)), RNG.normal(size=3)
W, ABOVE = 0.5 * RNG.normal(size=(5, 3)), RNG.normal(size=(3, 2))
WEIGHTS = {"weight_1": W, "weight_2": ABOVE}
FUNCTIONS = {
    "identity": torch.clone,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
}


def op(name, *args, **config):
    return call(f"predictive_coding.{name}", *args, **config)


def test_errors_are_signed_and_weighted():
    close(op("prediction_error", X, X), 0 * X)
    close(op("prediction_error", X + 1, X, np.arange(5)), np.broadcast_to(np.arange(5), X.shape))
    refuses(
        "precision must be finite and not negative", "predictive_coding.prediction_error", X, X, -1
    )
    refuses(r"W must be \[D, R\] with R = 3", "predictive_coding.prediction", R, W.T)


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_both_updates_descend_the_energy(activation):
    r, w = (torch.tensor(array, requires_grad=True) for array in (R, W))
    predicted = FUNCTIONS[activation](r @ w.T)
    ((torch.tensor(X) - predicted) ** 2 / 2).sum().backward()
    close(op("prediction", R, W, activation=activation), predicted.detach().numpy())
    e, config = X - predicted.detach().numpy(), {"lr": 0.1, "decay": 0.3, "activation": activation}
    step = op("update_representation", R, e, W, TOP, **config) - R
    close(step, -0.1 * (r.grad.numpy() + TOP + 0.3 * R))
    close(op("update_weights", W, R, e, **config) - W, -0.1 * (w.grad.numpy() / 6 + 0.3 * W))


def test_linear_inference_reaches_the_ridge_solution():
    r, x, curvature = np.zeros(3), X[0, 0], W.T @ W + 2 * np.eye(3)
    lr = 2 / np.linalg.eigvalsh(curvature)[[0, -1]].sum()
    for _ in range(50):
        r = op("update_representation", r, x - W @ r, W, lr=lr, decay=2)
    close(r, np.linalg.solve(curvature, W.T @ x))


def test_an_empty_batch_has_no_mean():
    refuses("are empty", "predictive_coding.update_weights", W, R[:0], X[:0])


def test_the_hierarchy_equals_its_expansion_and_learns_only_in_training():
    def errors(r1, r2):
        return X - np.tanh(r1 @ W.T), r1 - np.tanh(r2 @ ABOVE.T)

    r1, r2, step = np.zeros((2, 3, 3)), np.zeros((2, 3, 2)), {"lr": 0.1, "activation": "tanh"}
    for _ in range(4):
        e0, e1 = errors(r1, r2)
        r1 = op("update_representation", r1, e0, W, e1, **step)
        r2 = op("update_representation", r2, e1, ABOVE, **step)
    e0, e1 = errors(r1, r2)
    config = {"sizes": [3, 2], "steps": 4, "activation": "tanh", "lr_weights": 0.1}
    found = call(HIERARCHY, X, parameters=WEIGHTS, **config)
    for actual, expected in zip((*found.states, *found.errors), (r1, r2, e0, e1), strict=True):
        close(actual, expected)
    close(found.energy, ((e0**2).sum(-1) + (e1**2).sum(-1)) / 2)

    assert not trace_call(find_op(HIERARCHY), [X], config)[0].updates
    graph, arrays, _ = trace_call(find_op(HIERARCHY), [X], config, training=True)
    updates = CPU.compile(graph)(CPU.feed(graph, arrays | WEIGHTS), 0).updates
    close(CPU.fetch(updates["weight_1"]), op("update_weights", W, r1, e0, **step))
    close(CPU.fetch(updates["weight_2"]), op("update_weights", ABOVE, r2, e1, **step))


def test_the_energy_falls_to_the_least_squares_minimum():
    def settle(steps, **config):
        return call(HIERARCHY, X[0, 0], sizes=[3, 2], steps=steps, parameters=WEIGHTS, **config)

    energies = [settle(steps, activation="tanh", lr_state=0.05).energy for steps in range(8)]
    assert (np.diff(energies) < 0).all()
    system = np.block([[W, np.zeros((5, 2))], [-np.eye(3), ABOVE]])
    best, (residual,), *_ = np.linalg.lstsq(system, np.append(X[0, 0], np.zeros(3)))
    found = settle(2000, lr_state=2 / (np.linalg.svd(system)[1][[0, -1]] ** 2).sum())
    close(np.concatenate(found.states), best)
    close(found.energy, residual / 2)
