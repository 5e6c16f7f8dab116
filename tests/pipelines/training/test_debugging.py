"""Norms against PyTorch, traces, and where a divergence is said to begin."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from plait.backends.probing import ActivationSummariser
from plait.backends.torch.captured import CapturedLearner
from plait.errors import InputError
from plait.ops.catalogue import objectives
from plait.ops.catalogue.projection import linear
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.pipelines.artifacts import Artifact
from plait.pipelines.checkpoints.series import Series
from plait.pipelines.context import Context
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.sampler import Sampler
from plait.pipelines.models import named_code
from plait.pipelines.training.norms import Norms, Watcher
from plait.pipelines.training.settings import Training
from tests.backends.devices import CPU
from tests.backends.test_captured import record, update_of, with_state_and_a_table
from tests.backends.training import BATCH, classifier, labelled, learner_for, text
from tests.launching import TINY, run_inline, series, states
from tests.pipelines.modules import nets
from tests.pipelines.training import test_workers as workers
from tests.pipelines.training.test_against_pytorch import first_weights, folder_of, gpt
from tests.worker_pool import WorkerPool

SHORT = [*TINY, "train.steps=4", "train.eval_every=null", "~steps.bench"]
OWN_MODEL = [o for o in SHORT if not o.startswith("model.")]
BOTH = ["train.norms_every=2", "train.profile=2"]
BACKENDS = {"xla": ["backend=xla"], "metal": ["backend=metal", "backend.device=cpu"]}
# Each update adds 1 to the `level` of the model that `narrowing` writes.
CLIMBING = ["optimizer=sgd", "optimizer.lr=1", "optimizer.momentum=0", "train.clip=null"]
CLIMBING += ["train.schedule.kind=constant", "train.schedule.warmup=0", "train.steps=12"]
CLIMBING += ["train.log_every=100"]
FIRST_NODE = "the first node whose output is not finite is"


def first_batch(trial):
    data = Artifact(folder_of(trial, "tokens"), trial.records["tokens"].type)
    windows = open_split(data, "train", context=8)
    batch = windows.training_batch(Sampler(windows, 0, 4).draw(1))
    return torch.from_numpy(batch["tokens"]), torch.from_numpy(batch["targets"])


def norms(record, update):
    points = (values for n, values in record.series if n == update)
    return {k: v for values in points for k, v in values.items() if k.count("/") == 2}


def rms(x):
    return x.detach().square().mean().sqrt().item()


def stored(trial, *names):
    return [(folder_of(trial, "train") / name).read_bytes() for name in names]


def span_names(file):
    return {event.get("name") for event in json.loads(gzip.decompress(file))["traceEvents"]}


def test_norms_are_pytorchs(folder):
    more = ["model.layers=2", "train.micro_batch_size=3", "train.precision=fp64", "train.clip=0.01"]
    trial = run_inline(*SHORT, *more, "train.norms_every=3")
    w = {name: x.double().requires_grad_() for name, x in first_weights(trial).items()}
    tokens, targets = first_batch(trial)
    logits = gpt(w, tokens)
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()

    x = w["embed.weight"][tokens] + w["positions.weight"]
    normed = F.layer_norm(x, (16,), w["layers.0.attn_norm.weight"])
    outputs = {"positions": x, "layers.0.attn_norm": normed, "head": logits}
    outputs["layers.0.attn.qkv"] = normed @ w["layers.0.attn.qkv.weight"].T
    expected = {f"train/activation_rms/{name}": rms(x) for name, x in outputs.items()}
    for name, weight in w.items():
        layer = name.removesuffix(".weight")
        expected[f"train/weight_norm/{layer}"] = weight.norm().item()
        expected[f"train/gradient_norm/{layer}"] = weight.grad.norm().item()
    found = norms(trial.records["train"], 1)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)
    layers = {name.removesuffix(".weight") for name in w} | {"head", "layers.0", "layers.1"}
    assert {name.split("/")[2] for name in found if "activation" in name} == layers
    assert list(series(trial, "train/weight_norm/embed")) == [1, 3]


def check_settings_change_no_bits(overrides, debugging):
    plain = run_inline(*overrides)
    watched = run_inline(*overrides, *debugging)
    assert states(watched)["train"] == "ran"
    files = "model.safetensors", "optimizer.safetensors"
    assert stored(watched, *files) == stored(plain, *files)
    assert watched.records["train"].digest == plain.records["train"].digest
    # With dropout, only the update's own draws give gradients that add up to its norm.
    for update in (1, 2, 4):
        found = norms(watched.records["train"], update)
        total = np.linalg.norm([value for name, value in found.items() if "gradient" in name])
        assert total == pytest.approx(series(plain, "train/gradient_norm")[update], rel=1e-5)
    return watched


def test_a_cached_training_is_made_again_for_them_to_the_same_bits(folder):
    overrides = [*SHORT, "model.dropout=0.2"]
    trial = check_settings_change_no_bits(overrides, BOTH)
    names = span_names(*stored(trial, "attachments/trace.json.gz"))
    assert {"update 3", "update 4", "aten::mm"} <= names
    assert "update 2" not in names


def test_a_trace_is_keyed_by_the_layout_and_metal_refuses_one(folder):
    def asked(**settings):
        return Training(steps=1, batch_size=1, **settings).debugging()

    assert asked(norms_every=0, profile_after=9, compile=True) == {}
    assert asked(profile=1, compile=True) != asked(profile=1)
    with pytest.raises(InputError, match=r"train\.profile: the metal backend has no profiler"):
        run_inline(*SHORT, "train.profile=1", *BACKENDS["metal"])


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_other_backends_keep_their_bits_and_give_the_same_norms(folder, backend):
    debugging = BOTH if backend == "xla" else BOTH[:1]
    overrides = [*SHORT, "model.layers=2"]
    trial = check_settings_change_no_bits([*overrides, *BACKENDS[backend]], debugging)
    expected = norms(run_inline(*overrides, BOTH[0]).records["train"], 2)
    assert norms(trial.records["train"], 2) == pytest.approx(expected, rel=1e-4)
    if backend == "xla":
        assert {"update 3", "update 4"} <= span_names(*stored(trial, "attachments/trace.json.gz"))


def test_a_captured_update_is_watched_without_advancing_its_state():
    update = update_of(with_state_and_a_table)
    arrays = update.measured.initial_arrays(0) | update.graph.initial_arrays(0)
    plain, watched = (CapturedLearner(CPU, update, arrays, record) for _ in range(2))
    for seed in range(3):
        outcome = plain.step([text(seed)], 0.1, seed)
        _, gradients = Watcher(watched, layers_only=True).step([text(seed)], 0.1, seed)
        total = sum(summary.squares for summary in gradients.values()) ** 0.5
        assert total / outcome.count.item() == pytest.approx(outcome.gradient_norm.item())
    np.testing.assert_equal(watched.snapshot(), plain.snapshot())


@pytest.mark.parametrize(
    ("rule", "precision"), [("lbfgs", "fp32"), ("hebbian", "fp32"), ("adamw", "bf16")]
)
def test_any_kind_of_update_can_be_watched(tmp_path, rule, precision):
    model, points = classifier(precision, bias=False), Series(Context(output=tmp_path))
    plain, watched = (learner_for(CPU, model, rule, precision=precision) for _ in range(2))
    plain.step([labelled(0)], 0.1, 0)
    Norms(watched, points, 1).step(1, [labelled(0)], 0.1, 0)
    np.testing.assert_equal(watched.snapshot(), plain.snapshot())
    found = points.latest("train/gradient_norm", "train/weight_norm", "train/activation_rms")
    assert len(found) == (4 if rule == "hebbian" else 6)


@pytest.mark.parametrize(("classes", "layers"), [(8, ["up", "head"]), (4096, ["up"])])
def test_norms_make_no_logits_that_training_does_not(classes, layers):
    def model(x, label):
        hidden = linear.at("up")(x, out_features=2)
        logits = linear.at("head")(hidden, out_features=classes)
        return {"loss": objectives.classification(logits, label).loss}

    inputs = {"x": TensorType("float32", (BATCH, 2)), "label": TensorType("int64", (BATCH,))}
    graph = trace(model, inputs, training=True)
    batch = {"x": np.ones((3, 2), np.float32), "label": np.zeros(3, np.int64)}
    summarise = ActivationSummariser(CPU, graph, layers_only=True)
    found = summarise(CPU.hold(graph.variables, graph.initial_weights(0)), [(batch, 0)])
    assert [probe.origin.path for probe in found] == layers


@pytest.fixture
def module(folder, monkeypatch):
    """Gives the overrides that train a class of nets.py."""
    shutil.copy(nets.__file__, folder)
    (folder / "conf/model").mkdir(parents=True)
    monkeypatch.setattr(named_code, "_NAMED", {})

    def choose(name, **arguments):
        config = {"_target_": f"nets.{name}", "vocab": "$vocab", **arguments}
        (folder / "conf/model/net.yaml").write_text(json.dumps(config))
        return [*OWN_MODEL, "model=net", "train.context=8"]

    yield choose
    sys.modules.pop("nets", None)


def test_a_modules_norms_are_pytorchs(module):
    trial = run_inline(*module("Net"), "train.norms_every=9")
    net = nets.Net(trial.records["tokenizer"].type.vocab)
    net.load_state_dict(first_weights(trial))
    tokens, targets = first_batch(trial)
    F.cross_entropy(net(tokens).flatten(0, 1), targets.flatten()).backward()
    outputs = {"embed": net.embed(tokens), "rnn": net.rnn(net.embed(tokens))[0]}
    expected = {}
    for name, x in (outputs | {"head": net(tokens)}).items():
        own = list(net.get_submodule(name).parameters())
        expected[f"train/activation_rms/{name}"] = rms(x)
        expected[f"train/weight_norm/{name}"] = torch.nn.utils.get_total_norm(own).item()
        gradients = [weight.grad for weight in own]
        expected[f"train/gradient_norm/{name}"] = torch.nn.utils.get_total_norm(gradients).item()
    assert norms(trial.records["train"], 1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.long
def test_a_module_that_moves_its_own_state_keeps_its_bits(module):
    check_settings_change_no_bits(module("Stateful", noise=0.1), BOTH[:1])


def test_a_modules_divergence_names_its_submodule(module):
    overrides = module("Net")
    with Path("nets.py").open("a") as file:
        file.write(
            "\n\nNet.forward = lambda self, x: self.head(self.rnn(self.embed(x).log())[0])\n"
        )
    (error,) = run_inline(*overrides, may_fail=True).errors
    assert error.message == f"the loss is nan at update 1: {FIRST_NODE} model.rnn (GRU)"


def narrowing(folder, *, start=4.5, op="math.log"):
    """A loss of `-level`, beside a masked softmax and a node that fails once `level` is too high."""
    graph = {
        "embed": {"op": "embedding.token", "in": "tokens", "config": {"vocab_size": 99, "d_model": 8}},
        "masked": {"op": "my.mask", "in": "embed"},
        "scaled": {"op": "math.mul", "in": ["masked", 2.0]},
        "mixed": {"op": "math.softmax", "in": "scaled"},
        "level": {"op": "tensor.parameter"},
        "room": {"op": "math.sub", "in": [start, "level"]},
        "fragile": {"op": op, "in": "room"},
        "losses": {"op": "my.losses", "in": ["mixed", "fragile", "level"]},
        "objective": {"op": "objective.mean", "in": "losses"},
    }  # fmt: skip
    inputs = {"tokens": {"dtype": "int64", "shape": ["batch", "time"]}}
    spec = {"context": 8, "inputs": inputs, "graph": graph, "outputs": {"loss": "objective"}}
    (folder / "conf/model").mkdir(parents=True, exist_ok=True)
    (folder / "conf/model/narrowing.yaml").write_text(json.dumps(spec))
    (folder / "narrowing_ops.py").write_text(OPS)
    return [*OWN_MODEL, "model=narrowing", "imports=[narrowing_ops]", *CLIMBING]


OPS = """
from plait.ops import op, tensor as T

@op("my.mask")
def mask(x):
    return T.where(T.arange(8) < 4, x, float("-inf"))

@op("my.losses")
def losses(mixed, fragile, level):
    return 0 * (mixed.sum(-1) + fragile) - level
"""


@pytest.fixture
def own_ops(monkeypatch):
    from plait.ops import registry

    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    yield
    sys.modules.pop("narrowing_ops", None)


@pytest.mark.usefixtures("own_ops")
@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        (
            {"start": 5.0},
            ["checkpoint.every=7", "checkpoint.milestones=[2]"],
            f"the loss is nan at update 6: {FIRST_NODE} model.fragile (math.log)",
        ),
        (
            {},
            ["train.eval_every=5"],
            f"the validation loss is nan at update 5: {FIRST_NODE} model.fragile (math.log)",
        ),
        (
            {"start": 5.0, "op": "math.sqrt"},
            [],
            "the gradient is nan at update 6: every node's output is finite; going back from the "
            "loss, the first gradient that is not is that of level.weight",
        ),
    ],
    ids=["-inf, from a checkpoint", "validation", "gradient"],
)
def test_a_divergence_is_traced_past_masks_and_spoilt_weights(folder, model, more, message):
    (error,) = run_inline(*narrowing(folder, **model), *more, may_fail=True).errors
    assert (error.message, error.exit_status) == (message, 1)


BLOWING_UP = ["model.layers=2", "optimizer=sgd", "optimizer.lr=1e3", "optimizer.weight_decay=1e3"]
BLOWING_UP += ["train.steps=30", "train.log_every=100", "train.schedule.warmup=0"]


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_other_backends_repeat_a_divergence(folder, backend):
    (error,) = run_inline(*SHORT, *BLOWING_UP, *BACKENDS[backend], may_fail=True).errors
    assert error.message.partition(": ")[2].startswith((FIRST_NODE, "every node's output"))


@pytest.mark.long
@pytest.mark.usefixtures("own_ops")
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_several_workers(folder, backend):
    overrides = [*SHORT, "model.layers=2", "train.batch_size=5", "train.steps=2"]
    expected = norms(workers.run(None, *overrides, BOTH[0])["train"], 2)
    pool = WorkerPool(backend, 2)
    try:
        for strategy in ("ddp", "fsdp"):
            two = ["train.workers=2", f"train.strategy={strategy}", f"backend={backend}"]
            plain, watched = (workers.run(pool, *overrides, *two, *more) for more in ([], BOTH))
            assert watched["train"].digest == plain["train"].digest
            assert norms(watched["train"], 2) == pytest.approx(expected, rel=1e-4)
            traces = [f"attachments/trace-rank{rank}.json.gz" for rank in range(2)]
            assert watched["train"].attachments == traces

            saving = "checkpoint.milestones=[2]"
            errors = workers.run(pool, *narrowing(folder), *two, saving)["train"]
            message = f"the loss is nan at update 6: {FIRST_NODE} model.fragile (math.log)"
            assert [error.message for error in errors] == [message] * 2
    finally:
        pool.close()
