"""Every template's costs, against what PyTorch does when it trains the template."""

import numpy as np
import pytest
import torch

from plait.backends.torch.costs import Head
from plait.ops.costs.inventory import count_parameters
from plait.ops.costs.work import Work
from plait.ops.costs.worker import Worker
from plait.ops.sizes import evaluate
from plait.ops.update import LOSS_SUM, OptimizerSpec, build_update
from plait.pipelines.models.edits.rewrites import LowRank
from plait.pipelines.planning.costing.report import with_loss
from tests.ops.costs.truth import CPU, Eager, random_inputs
from tests.templates import CASES, model_of, small_batch


def assert_true_costs(model, *, precision="fp32", recompute=False, accumulates=False):
    graph = with_loss(model.graph(training=True, precision=precision))
    update = build_update(graph, OptimizerSpec(), None, precision)
    worker = Worker(CPU.traits.lower(update.measured), update, recompute=recompute)
    sizes = small_batch(graph)
    arrays = graph.initial_arrays(0) | random_inputs(graph, sizes)
    eager = Eager(worker.lowered, arrays, update.differentiated, LOSS_SUM, recompute=recompute)

    counts = count_parameters(worker.lowered, sizes, 1)
    assert counts.total == sum(eager.given[name].numel() for name in graph.parameters)
    assert counts.trainable == sum(leaf.numel() for leaf in eager.leaves)
    work = Work(*(evaluate(part, sizes) for part in vars(worker.work).values()))
    forward, both = eager.flops()
    # A fused head makes its gradients early. They are counted as the backward pass's.
    early = any(node.attributes.get("summed") for node in worker.lowered.body)
    assert work.training == both and (work.forward == forward or early)

    passing = worker.footprint(sizes, accumulates=accumulates)
    memory = worker.memory(passing)
    assert memory.weights == sum(eager.given[name].nbytes for name in graph.variables)
    assert memory.gradients == sum(leaf.grad.nbytes for leaf in eager.leaves)
    assert memory.activations == pytest.approx(eager.saved(), rel=0.01)
    # oneDNN borrows buffers whose size depends on the processor, and on some it takes over bf16
    # matmuls. It stays on for convolutions, which would otherwise unfold their whole input.
    convolves = any(node.operation.name == "conv" for node in worker.lowered.body)
    with torch.backends.mkldnn.flags(enabled=convolves, allow_tf32=None):
        peak = eager.peak(accumulates=accumulates)
    assert passing.peak <= 1.1 * peak
    assert convolves or passing.peak >= 0.9 * peak
    return work, memory


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_costs_are_those_of_pytorch(case, precision):
    assert_true_costs(model_of(case), precision=precision)


@pytest.mark.parametrize("case", ["gpt", "llama with a window", "mixtral", "whisper"])
def test_checkpointing_trades_memory_for_recomputation(case):
    work, _ = assert_true_costs(model_of(case), recompute=True)
    assert 0 < work.recomputed < work.forward


def test_gradients_that_add_up_over_micro_batches():
    assert_true_costs(model_of("gpt", vocab=3000), accumulates=True)


@pytest.mark.parametrize(
    ("precision", "frozen"), [("fp32", ()), ("bf16", ()), ("fp32", ("embed.weight",))]
)
def test_a_head_that_is_fused_with_its_loss(precision, frozen, monkeypatch):
    monkeypatch.setattr(Head, "chunk_rows", lambda self, classes: 48)
    model = model_of("gpt", vocab=5000, layers=1, width=32).model_copy(update={"frozen": frozen})
    _, memory = assert_true_costs(model, precision=precision)
    assert memory.activations < 4 * 32 * 5000 * 2


def test_nothing_is_kept_or_differentiated_below_the_first_trained_weight():
    model = model_of("gpt", tied=False)
    frozen = tuple(name for name in model.graph().parameters if name != "head.weight")
    work, memory = assert_true_costs(model.model_copy(update={"frozen": frozen}))
    tokens, width, vocab = 4 * 32, 128, 100
    assert work.backward == 2 * tokens * width * vocab
    assert memory.optimizer == 2 * 4 * width * vocab + 8


def test_lora():
    model = model_of("llama")
    targets = {f"layers.{i}.attn.{name}": () for i in range(2) for name in "qv"}
    edit = LowRank(targets=targets, rank=4, alpha=8, dropout=0.1, froze=())
    adapted = model.model_copy(update={"edits": (edit,), "frozen": tuple(model.graph().parameters)})
    _, memory = assert_true_costs(adapted)
    assert memory.gradients == 4 * len(targets) * 4 * (128 + 128)


def test_a_tensor_with_three_consumers_is_kept_once():
    """Llama's q, k and v all keep the norm's output, where GPT has one fused projection."""
    graph = model_of("llama").graph(training=True)
    update = build_update(graph, OptimizerSpec())
    retained = (
        Worker(CPU.traits.lower(update.measured), update).footprint(small_batch(graph)).retained
    )
    kept = [retained.get(f"layers.1.attn.{name}", 0) for name in "qkv"]
    assert kept == [np.empty((4, 32, 128), np.float32).nbytes, 0, 0]
