"""A head that is fused with its loss, against the same graph with no kernel, and against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from plait.backends.interface import Gradient
from plait.backends.parity import Case, differences
from plait.backends.torch import head, modules
from plait.backends.torch.costs import Head
from plait.backends.traits import HEAD_KERNEL
from plait.errors import CheckError
from plait.ops import tensor as T
from plait.ops.catalogue import objectives
from plait.ops.catalogue.losses import cross_entropy
from plait.ops.catalogue.projection import linear
from plait.ops.fused_head import FUSED_HEAD
from plait.ops.narrowing import held_as
from plait.ops.passes import lower, select
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.pipelines.evaluation.scoring import scoring_graph
from plait.pipelines.models.edits.rewrites import LowRank
from tests.backends.devices import BACKENDS, CPU
from tests.backends.training import learner_for, train
from tests.templates import model_of

VOCAB = 4099
FUSING = {
    label: backend
    for label, backend in BACKENDS.items()
    if any(kernel.name == FUSED_HEAD for kernel in backend.traits.kernels)
}
each_backend = pytest.mark.parametrize("backend", FUSING.values(), ids=FUSING)
TARGETS = np.array([[-100, 7, VOCAB - 1, 0, 3], [-100] * 5, [5, 5, -100, 9, 4000]])
BATCH = {"tokens": np.abs(TARGETS), "targets": TARGETS, "mask": TARGETS >= 0}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(Head, "chunk_rows", lambda self, classes: 4)
    if "xla:cpu" in FUSING:
        monkeypatch.setattr("plait.backends.jax.head.head_chunks", lambda n, _: (-(-n // 4), 4))


def fused_nodes(graph, backend=CPU):
    return [n for n in backend.traits.lower(graph).body if n.operation.name == FUSED_HEAD]


def head_case(objective, precision="fp32", targets=TARGETS):
    def model(x, targets):
        return {"loss": objective(linear.at("head")(x, out_features=VOCAB), targets)}

    inputs = {"x": TensorType("float32", (3, 5, 8)), "targets": TensorType("int64", (3, 5))}
    graph = trace(model, inputs, training=True, precision=precision)
    x = np.random.default_rng(0).normal(size=(3, 5, 8)).astype(np.float32)
    arrays = graph.initial_arrays(0) | {"x": x, "targets": targets}
    return Case("head", graph, arrays, Gradient("loss", ("x", *graph.trainable)))


def smoothed(logits, targets):
    return 0.3 * objectives.language_model(logits, targets, label_smoothing=0.1).loss.sum.sum()


def assert_as_unfused(case, backend):
    expanded = case.observe(backend, backend.load(lower(case.graph), case.gradient))
    assert not list(differences(case.observe(backend), expanded, HEAD_KERNEL.tolerance))


def tiny(template="gpt", **settings):
    return model_of(template, vocab=VOCAB, layers=1, width=16, **settings)


@each_backend
@pytest.mark.parametrize("padding", [0, 61])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-6), ("bf16", 2**-7)])
def test_the_loss_and_gradients_are_pytorchs(backend, precision, tolerance, padding, monkeypatch):
    monkeypatch.setattr(Head, "padding", lambda *_: padding)
    case = head_case(smoothed, precision)
    (node,) = fused_nodes(case.graph, backend)
    assert node.attributes["summed"] and not node.attributes["predicts"]
    leaves = [torch.tensor(case.arrays[n], requires_grad=True) for n in case.gradient.wrt]
    logits = F.linear(*(leaf.double() for leaf in leaves)).flatten(0, 1)
    targets = torch.tensor(TARGETS).flatten()
    loss = 0.3 * F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)
    gradients = zip(case.gradient.wrt, torch.autograd.grad(loss, leaves), strict=True)
    expected = {f"gradient of {name}": gradient.numpy() for name, gradient in gradients}
    expected["output loss"] = loss.detach().float().numpy()
    assert not list(differences(case.observe(backend), expected, tolerance))


def _each(logits, targets):
    return cross_entropy(logits, targets, reduction="none")


UNEVEN = {
    "rows with weights": lambda z, t: _each(z, t).sum(1) * T.constant([1.0, 2.0, -3.0]),
    "a function of each row": lambda z, t: T.sin(objectives.language_model(z, t).loss.sum),
    "a mask of its own": lambda z, t: objectives.mean(_each(z, t), t > 4).sum,
    "a mask of another id": lambda z, t: objectives.mean(_each(z, t), ~T.equal(t, 5)).sum,
}


@each_backend
@pytest.mark.parametrize("objective", UNEVEN.values(), ids=UNEVEN)
def test_losses_that_are_not_just_summed_get_their_own_gradients(backend, objective):
    case = head_case(objective)
    (node,) = fused_nodes(case.graph, backend)
    assert not node.attributes["summed"]
    assert_as_unfused(case, backend)


@each_backend
def test_a_batch_with_no_target_has_no_gradient(backend):
    found = head_case(smoothed, targets=np.full((3, 5), -100)).observe(backend)
    assert len(found) == 4 and not any(array.any() for array in found.values())


@each_backend
def test_a_target_outside_the_vocabulary_is_still_refused(backend):
    with pytest.raises(CheckError, match="target"):
        head_case(smoothed, targets=np.full((3, 5), VOCAB)).observe(backend)


def test_logits_that_anything_else_reads_are_left_whole():
    assert not fused_nodes(head_case(lambda z, t: smoothed(z, t) + (z * z).sum()).graph)
    assert not fused_nodes(head_case(lambda z, t: smoothed(T.tanh(z), t)).graph)
    assert not fused_nodes(tiny().graph())


def test_a_small_vocabulary_is_left_whole():
    assert not fused_nodes(scoring_graph(model_of("gpt", vocab=256).graph()))


def with_lora(model, target):
    edit = LowRank(targets={target: ()}, rank=2, alpha=8, dropout=0.0, froze=())
    return model.model_copy(update={"edits": (edit,), "frozen": tuple(model.graph().parameters)})


MODELS = {
    "tied": tiny,
    "a penalty": lambda: tiny("mixtral"),
    "LoRA below a frozen head": lambda: with_lora(tiny("llama"), "layers.0.attn.v"),
    "LoRA on the head": lambda: with_lora(tiny("llama"), "head"),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_template_trains_as_it_does_unfused(model):
    graph = model().graph(training=True, sizes={"batch": 3, "time": 5})
    moved = Case.of("template", graph, BATCH).arrays
    case = Case(
        "template", select(graph, ["loss.sum"]), moved, Gradient("loss.sum", graph.trainable)
    )
    (node,) = fused_nodes(case.graph)
    assert node.attributes["summed"]
    assert_as_unfused(case, CPU)


@each_backend
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_scoring_counts_right_tokens_and_holds_no_logits(backend, precision):
    model = tiny()
    whole = model.graph(precision=precision)
    arrays = whole.initial_arrays(0) | BATCH
    logits = backend.run(whole, arrays)["logits"]
    arrays["targets"] = np.where(BATCH["tokens"] < 9, logits.argmax(-1), TARGETS)
    graph = scoring_graph(whole)
    made = (value for node in backend.traits.lower(graph).body for value in node.outputs)
    assert not [value for value in made if value.shape[-1:] == (VOCAB,)]
    found, expected = backend.run(graph, arrays), backend.run(whole, arrays)
    assert found["accuracy.sum"].tolist() == [3, 0, 2]
    assert not list(differences(expected, found, 2e-6 if precision == "fp32" else 2**-7))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_weight_that_is_stored_in_bfloat16_reaches_the_kernel_as_it_is(precision):
    case = head_case(smoothed, precision)
    graph, gradient = held_as(case.graph, {"head.weight": "bfloat16"}), Gradient("loss", ("x",))
    lowered = CPU.traits.lower(graph)
    weight = lowered.parameters["head.weight"].value
    assert [node.operation.name for node in lowered.body if weight in node.inputs] == [FUSED_HEAD]
    rounded = torch.tensor(case.arrays["head.weight"]).bfloat16()
    arrays = case.arrays | {"head.weight": rounded.float().numpy()}
    found = CPU.compile(graph, gradient)(CPU.feed(case.graph, arrays) | {"head.weight": rounded}, 0)
    expected = replace(case, arrays=arrays).observe(CPU)["gradient of x"]
    assert np.array_equal(CPU.fetch(found.gradients["x"]), expected)


def test_a_frozen_head_in_bfloat16_gets_no_gradient_buffer():
    x = torch.randn(6, 64, dtype=torch.bfloat16, requires_grad=True)
    weight, target = torch.randn(VOCAB, 64, dtype=torch.bfloat16), torch.arange(6)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        found = torch.ops.plait.head(x, weight, None, None, None, target, -100, 0.0, False, True)
        found[0].sum().backward()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    assert x.grad.any() and max(event.nbytes() for event in events) < weight.nbytes


@pytest.mark.parametrize(
    ("precision", "options", "tolerance"),
    [
        ("fp32", {"options": {"recompute": True}}, 1e-5),
        pytest.param("fp32", {"compiled": True}, 1e-5, marks=pytest.mark.long),
        pytest.param("bf16", {"compiled": True}, 2**-7, marks=pytest.mark.long),
    ],
)
def test_a_learner_trains_as_it_does_unfused(precision, options, tolerance, monkeypatch):
    monkeypatch.setattr(Head, "padding", lambda self, classes, size: 61 * (size == 2))

    def trained(**options):
        graph = tiny().graph(training=True, precision=precision)
        learner = learner_for(CPU, graph, "sgd", precision=precision, lr=0.1, **options)
        return {"figures": train(learner, [BATCH] * 3), **learner.snapshot()}

    # As on a GPU, where the head is compiled too.
    monkeypatch.setattr(modules, "_by_device", lambda eager, program, *given: program(*given))
    head._compiled_score.cache_clear()
    found = trained(**options)
    assert head._compiled_score.cache_info().misses == ("compiled" in options)
    monkeypatch.setattr(CPU, "traits", replace(CPU.traits, fused_head_classes=VOCAB + 1))
    assert not list(differences(found, trained(), tolerance))
