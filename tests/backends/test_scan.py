"""On `xla`, equal layers are compiled once. PyTorch, which runs each by itself, is the oracle."""

from dataclasses import replace

import numpy as np
import pytest

from plait.backends.functional import random_key
from plait.backends.parity import Case, differences
from plait.errors import CheckError
from plait.ops import Init, State, parameter
from plait.ops import tensor as T
from plait.ops.catalogue import objectives
from plait.ops.catalogue.control import repeat
from plait.ops.catalogue.probability import dropout
from plait.ops.catalogue.projection import linear
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.pipelines.models.edits.rewrites import LowRank
from plait.pipelines.training.packing import training_graph
from plait.pipelines.training.settings import Training
from tests.backends.devices import CPU, host
from tests.backends.training import BATCH, labelled, learner_for, text, train
from tests.templates import model_of

jax = pytest.importorskip("jax")
PACKED = Training(steps=1, batch_size=1, pack=True)
BATCHES = [labelled(seed, rows=4) for seed in range(3)]


def deep(count=3, p=0.0, **options):
    """Each layer has weights, state and a check, and all read one value that none of them makes."""

    def layer(x, first):
        gain = parameter("gain", (), Init(value=1.0))
        T.check(gain < 9, "the gain is {}", gain)
        centre = State("centre", (4,))
        centre.assign(centre.value / 2 + x.mean(0))
        return x + gain * dropout(T.tanh(linear.at("mix")(x + first, out_features=4)), p=p)

    def model(x, label):
        logits = repeat.at("layers")(x, 2 * x, count=count, body=layer, **options)
        return {"loss": objectives.classification(logits, label).loss}

    inputs = {"x": TensorType("float32", (BATCH, 4)), "label": TensorType("int64", (BATCH,))}
    return trace(model, inputs, training=True)


def trained(backend, model, rule="sgd", batches=BATCHES, rows=None, **config):
    learner = learner_for(backend, model, rule, **{"lr": 0.05, **config})
    return {"figures": train(learner, batches, rows), **learner.snapshot()}


def traced_update(model, monkeypatch, batch=BATCHES[0], rule="adamw", **config):
    backend = host("xla")
    with monkeypatch.context() as patch, backend.settings():
        patch.setattr(backend, "stage", lambda function, **_: function)
        learner, key = learner_for(backend, model, rule, **config), random_key(0)
        inputs = backend.feed(learner.graph, batch)
        return str(jax.make_jaxpr(learner._whole)(learner.arrays, inputs, key, 0.1, key))


def test_xla_traces_one_layer_and_one_run_of_its_rules(monkeypatch):
    few, many = (traced_update(deep(count), monkeypatch) for count in (3, 9))
    for primitive in ("dot_general", "tanh", "sqrt", "reduce_sum"):
        assert few.count(f"= {primitive}") == many.count(f"= {primitive}") > 0


def test_xla_trains_equal_layers_under_their_names_and_resumes_to_the_same_bits():
    backend, model, config = host("xla"), deep(), {"lr": 0.05, "clip": 0.5, "momentum": 0.9}
    learner = learner_for(backend, model, "sgd", **config)
    first, midway = train(learner, BATCHES[:1]), learner.snapshot()
    figures, end = np.vstack([first, train(learner, BATCHES[1:], first=1)]), learner.snapshot()
    assert not list(differences({"figures": figures, **end}, trained(CPU, model, **config)))
    resumed = learner_for(backend, model, "sgd", start=midway, **config)
    train(resumed, BATCHES[1:], first=1)
    assert not list(differences(resumed.snapshot(), end, 0))

    learner.assign({"layers.1.gain": np.float32(10)})
    with pytest.raises(CheckError, match=r"layers\.1.*the gain is 10"):
        train(learner, BATCHES[:1])


def test_xla_evaluates_equal_layers_with_one_program(monkeypatch):
    backend, tanh, traces = host("xla"), jax.numpy.tanh, []
    lowerings = pytest.importorskip("plait.backends.jax.kernels").LOWERINGS
    monkeypatch.setitem(lowerings, "tanh", lambda x: traces.append(x) or tanh(x))
    case = Case.of("deep", deep(5), BATCHES[0], differentiable=False)
    assert not list(differences(case.observe(backend), case.observe(CPU)))
    assert len(traces) == 1


@pytest.mark.long
@pytest.mark.parametrize("recompute", [False, True])
def test_xla_drops_the_units_that_unrolled_layers_would(recompute):
    backend, model = host("xla"), deep(p=0.5)
    found = trained(backend, model, rows=3, options={"recompute": recompute})
    assert not list(differences(found, trained(backend, replace(model, layers=()), rows=3)))
    assert list(differences(found, trained(backend, deep(), rows=3)))


def frozen(graph, *layers):
    still = [name for name in graph.parameters if name.split(".")[1] in layers]
    changed = {name: replace(graph.parameters[name], trainable=False) for name in still}
    return replace(graph, parameters={**graph.parameters, **changed})


UNUSUAL = {
    "shared weights": (lambda: deep(share_weights=True), "adamw", {}),
    "frozen layers": (lambda: frozen(deep(6), "0", "1", "3"), "adamw", {}),
    "a rate of its own": (deep, "adamw", {"groups": {"one": {"match": "layers.1", "lr": 0.2}}}),
    "a rule of its own": (deep, "muon", {"hidden_only": False, "exclude": "layers.1"}),
    "norms of each weight": (deep, "lamb", {}),
}


@pytest.mark.long
@pytest.mark.parametrize("rows", [None, 3])
@pytest.mark.parametrize(("model", "rule", "config"), UNUSUAL.values(), ids=UNUSUAL)
def test_xla_trains_layers_that_are_treated_unlike(model, rule, config, rows):
    found, expected = (trained(b, model(), rule, rows=rows, **config) for b in (host("xla"), CPU))
    assert not list(differences(found, expected))


def small(name, **settings):
    return model_of(name, **{"layers": 4, "width": 16, "heads": 2, "vocab": 7, **settings})


def with_lora(*layers):
    model, targets = small("llama", layers=6), {f"layers.{n}.attn.v": () for n in layers}
    edit = LowRank(targets=targets, rank=2, alpha=8, dropout=0.0, froze=())
    return model.model_copy(update={"edits": (edit,), "frozen": tuple(model.graph().parameters)})


TEMPLATES = {
    "gpt": (lambda: small("gpt", bias=True).graph(training=True), 1),
    "a window": (lambda: small("llama", kv_heads=1, window=3).graph(training=True), 1),
    "experts": (lambda: small("mixtral", kv_heads=1).graph(training=True), 1),
    "packed": (lambda: training_graph(small("llama"), PACKED), 1),
    "LoRA on all": (lambda: with_lora(*range(6)).graph(training=True), 1),
    "LoRA on the last": (lambda: with_lora(3, 4, 5).graph(training=True), 2),
    "LoRA on every other": (lambda: with_lora(1, 3, 5).graph(training=True), 0),
}


@pytest.mark.long
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("model", "scans"), TEMPLATES.values(), ids=TEMPLATES)
def test_xla_trains_a_template_as_pytorch_does(model, scans, recompute):
    backend, graph = host("xla"), model()
    runs = pytest.importorskip("plait.backends.jax.scan").runs
    assert (
        sum(bool(run.roles) for run in runs(backend.traits.lower(graph), graph.trainable)) == scans
    )
    places = np.tile(np.arange(20), (4, 1))
    more = {"segments": 1 + places // 7, "positions": places % 7, "mask": places < 18}
    batches = [text(seed) | more for seed in (0, 1)]
    found = trained(backend, graph, batches=batches, options={"recompute": recompute})
    assert not list(differences(found, trained(CPU, graph, batches=batches)))
