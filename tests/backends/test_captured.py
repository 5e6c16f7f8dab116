"""A captured update. Without a GPU, a recording of PyTorch's calls stands for the CUDA graph."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from plait.backends.choice import BackendChoice
from plait.backends.parallel import Layout
from plait.backends.selection import open_backend, traits_of
from plait.backends.torch.captured import CapturedLearner
from plait.errors import CheckError, InputError
from plait.ops import tensor as T
from plait.ops.catalogue import objectives
from plait.ops.catalogue.embedding import token
from plait.ops.catalogue.normalisation import batchnorm
from plait.ops.catalogue.probability import dropout
from plait.ops.catalogue.projection import linear
from plait.ops.sizes import symbol
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.ops.update import OptimizerSpec, build_update
from tests.backends.devices import BACKENDS, CPU
from tests.backends.training import text

IDS = TensorType("int64", (symbol("batch"), symbol("time")))
CAPTURING = BackendChoice(name="cuda", cuda_graph=True)
aten = torch.ops.aten


class Recording(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python, and takes numbers and buffers as they were."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not aten._local_scalar_dense.default, "a read back to the host"
        assert function is not aten.lift_fresh.default, "a copy from the host"
        result = function(*arguments, **(options or {}))
        self.calls.append((function, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self, outcome):
        made = {}
        for function, *given, old in self.calls:
            arguments, options = tree_map_only(torch.Tensor, lambda x: made.get(id(x), x), given)
            new = function(*arguments, **options)
            made.update(zip(map(id, tree_leaves(old)), tree_leaves(new), strict=True))
        for figure in tree_leaves(outcome):
            figure.copy_(made[id(figure)])
        return outcome


def record(work):
    with Recording() as recording:
        outcome = work()
    return outcome, lambda: recording.replay(outcome)


def graph_of(middle):
    def model(tokens, targets):
        x = middle(token.at("embed")(tokens, vocab_size=7, d_model=4, init_std=1.0))
        logits = linear.at("head")(x, out_features=7, bias=False)
        return {"loss": objectives.language_model(logits, targets).loss}

    return trace(model, {"tokens": IDS, "targets": IDS}, training=True)


def with_state_and_a_table(x):
    return batchnorm.at("norm")(x.swap()).swap() * T.constant([1.0, 2.0, 3.0, 4.0])


def update_of(middle, optimizer="adamw"):
    rule = OptimizerSpec(op=f"train.optimizer.{optimizer}", lr=0.1)
    return build_update(graph_of(middle), rule, None if optimizer == "lbfgs" else 1.0, "fp32")


@pytest.fixture(params=["recorded", "cuda"])
def learners(request):
    """Opens an ordinary learner and a captured one."""
    if request.param == "cuda" and "cuda" not in BACKENDS:
        pytest.skip("needs a CUDA GPU")

    def both(update):
        arrays = update.measured.initial_arrays(0) | update.graph.initial_arrays(0)
        if request.param == "recorded":
            return CPU.open_learner(update, arrays), CapturedLearner(CPU, update, arrays, record)
        return [b.open_learner(update, arrays) for b in (BACKENDS["cuda"], open_backend(CAPTURING))]

    return both


@pytest.mark.parametrize(
    ("middle", "optimizer", "parts"),
    [
        (with_state_and_a_table, "adamw", 2),
        (with_state_and_a_table, "lion", 1),
        (lambda x: dropout(x, p=0.3), "adamw", 1),
    ],
)
def test_replays_follow_the_batch_the_rate_and_the_seed(learners, middle, optimizer, parts):
    plain, captured = learners(update_of(middle, optimizer))
    addresses = {name: array.data_ptr() for name, array in captured.arrays.items()}
    outcomes = {plain: [], captured: []}
    for seed, length in enumerate([9, 9, 5, 9, 5, 9]):
        batches = [text(10 * seed + part, lengths=(3, length)) for part in range(parts)]
        for learner, own in outcomes.items():
            own.append(learner.step(batches, 0.1 / (1 + seed), seed))
    # As in training, they are read long after their updates.
    wanted, found = ([[float(x) for x in each[:3]] for each in own] for own in outcomes.values())
    assert np.array(found) == pytest.approx(np.array(wanted), rel=1e-5)
    weights = captured.snapshot()
    for name, expected in plain.snapshot().items():
        assert weights[name] == pytest.approx(expected, abs=1e-5), name
    assert addresses == {name: array.data_ptr() for name, array in captured.arrays.items()}


def test_a_check_that_fails_in_a_replay_is_raised_for_that_update(learners):
    _, learner = learners(update_of(T.tanh))
    bad = {**text(1), "tokens": text(1)["tokens"] + 7}
    first, failed, last = (learner.step([batch], 0.1, 0) for batch in (text(0), bad, text(2)))
    for outcome in (first, last):
        learner.backend.verify(learner.graph, outcome.checks[0])
    with pytest.raises(CheckError, match="embed"):
        learner.backend.verify(learner.graph, failed.checks[0])


def halved(x):
    return x * T.while_loop(lambda c: c[0].max() > 1, lambda c: [c[0] / 2], [T.stop_gradient(x)])[0]


@pytest.mark.parametrize(
    ("layout", "middle", "optimizer", "message"),
    [
        (Layout(workers=2), T.tanh, "adamw", "several workers"),
        (Layout(recompute=True), T.tanh, "adamw", "activation checkpointing"),
        (Layout(), T.tanh, "lbfgs", "a line search"),
        (Layout(), halved, "adamw", "whose while waits for the device"),
    ],
)
def test_what_needs_the_host_is_refused(layout, middle, optimizer, message):
    with pytest.raises(InputError, match=f"a CUDA graph cannot hold .*{message}"):
        layout.refuse_untested(traits_of(CAPTURING), update_of(middle, optimizer))
