"""Rules that move a stack of like weights at once, against the update's own graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from plait.backends.parity import differences
from plait.ops.registry import all_ops
from plait.ops.rule_batches import rule_batches
from plait.ops.update import OptimizerSpec, build_update
from tests.backends.devices import CPU
from tests.backends.training import learner_for, text
from tests.templates import model_of

RULES = [
    id.rpartition(".")[2]
    for id, op in all_ops().items()
    if id.startswith("train.optimizer.") and not (op.direction or op.activations)
]


def decoder(layers=2):
    return model_of("gpt", layers=layers, width=8, bias=True).graph(training=True)


@pytest.mark.parametrize("name", RULES)
def test_a_stack_moves_as_each_weight_would_alone(name):
    groups = {"one": {"match": "layers.1.mlp.up", "op": "train.optimizer.sgd", "momentum": 0.5}}
    learner = learner_for(CPU, decoder(), name, clip=0.5, groups=groups)
    assert max(len(batch.reads) for batch in rule_batches(learner.update, 2**18)) > 1
    places = {key: array.data_ptr() for key, array in learner.arrays.items()}
    for seed in range(2):
        totals, _ = learner.accumulate([text(seed)], seed)
        given = learner.arrays | totals | {"lr": torch.tensor(0.01)}
        result = CPU.compile(learner.update.graph)(given, 0)
        expected = {key: CPU.fetch(x) for key, x in (result.outputs | result.updates).items()}
        norm = CPU.fetch(learner.apply(totals, 0.01, seed))
        assert not list(differences({"gradient_norm": norm, **learner.snapshot()}, expected, 1e-6))
    assert places == {key: array.data_ptr() for key, array in learner.arrays.items()}


def test_a_batch_holds_no_more_than_its_limit():
    update = build_update(decoder(3), OptimizerSpec(op="train.optimizer.lion"))
    batches = [[reads[0] for reads in batch.reads] for batch in rule_batches(update, 2 * 8 * 32)]
    assert sorted(name for batch in batches for name in batch) == sorted(update.rules)
    for batch in (["layers.0.mlp.up.weight", "layers.1.mlp.up.weight"], ["embed.weight"]):
        assert batch in batches


def test_more_layers_take_no_more_products():
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            self.count += function.__name__.startswith(("mul", "mm", "bmm"))
            return function(*arguments, **keywords or {})

    def products(layers):
        learner = learner_for(CPU, decoder(layers), "muon")
        totals, _ = learner.accumulate([text(0)], 0)
        with Products() as seen:
            learner.apply(totals, 0.01, 0)
        return seen.count

    assert products(2) == products(4) > 0
