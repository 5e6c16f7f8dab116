"""A user's optimizer or state is treated by what it declares, as Plait's own are."""

import re
from pathlib import Path

import numpy as np
import pytest

from plait.backends.parallel import Layout
from plait.backends.parity import differences, small_decoder
from plait.errors import InputError
from plait.ops import State, op, registry
from plait.ops.catalogue import objectives
from plait.ops.catalogue.optimizers import Rate
from plait.ops.catalogue.projection import linear
from plait.ops.fingerprint import fingerprint
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.ops.update import OptimizerSpec, build_update, row_mixer
from tests.backends.devices import CPU, on_every_backend
from tests.backends.training import BATCH, classifier, labelled, learner_for, stack, text, train

BUILT_IN = [o for o in registry.all_ops().values() if o.kind == "optimizer"]
SHARDED = Layout(workers=2, strategy="fsdp")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))


def declare_the_manuals():
    page = (Path(__file__).parents[2] / "docs/optimizers.md").read_text()
    source = "".join(re.findall(r"```python\n(.*?)```", page, re.S))
    exec(source.replace('"my.', '"train.optimizer.'), {"__name__": "mine"})


def update_of(name):
    return build_update(stack(), OptimizerSpec(op=f"train.optimizer.{name}"))


def regressor(layer=lambda x: x):
    def model(x):
        return {"loss": objectives.mean(linear(layer(x), out_features=3, bias=False) ** 2)}

    return trace(model, {"x": TensorType("float32", (BATCH, 4))}, training=True)


@pytest.mark.parametrize(
    "rule", [o for o in BUILT_IN if not (o.activations or o.direction)], ids=lambda o: o.id
)
def test_built_in_optimizers_are_elementwise_just_if_they_say_so(rule):
    assert (row_mixer(build_update(stack(), OptimizerSpec(op=rule.id))) is None) == rule.elementwise


def test_only_an_optimizer_that_says_it_is_elementwise_gets_shards():
    declare_the_manuals()
    SHARDED.refuse_untested(CPU.traits, update_of("sign_sgd"))

    @op("train.optimizer.silent", kind="optimizer")
    def silent(w, g, *, lr: Rate = 0.1):
        return w - lr * g

    with pytest.raises(InputError, match=r"cannot give .*silent whole weights"):
        SHARDED.refuse_untested(CPU.traits, update_of("silent"))


def through_state(g):
    size = State("size", ())
    before = size.value
    size.assign(abs(g).max())
    return g / (1 + before)


@pytest.mark.parametrize(
    "step", [lambda g: g / abs(g).sum(), lambda g: g / g.shape[0] if g.ndim else g, through_state]
)
def test_an_optimizer_that_is_wrongly_called_elementwise_is_refused(step):
    @op("train.optimizer.mistaken", kind="optimizer", elementwise=True)
    def mistaken(w, g, *, lr: Rate = 0.1):
        return w - lr * step(g)

    with pytest.raises(InputError, match=r"mistaken\): is declared elementwise, but"):
        SHARDED.refuse_untested(CPU.traits, update_of("mistaken"))


@on_every_backend
def test_the_manuals_local_rule_gets_the_activations_of_the_whole_batch(backend):
    declare_the_manuals()
    model, x = regressor(), labelled(0)["x"]
    w = model.initial_arrays(0)["weight"]
    learner = learner_for(backend, model, "anti_hebbian", lr=0.1)
    train(learner, [{"x": x}], rows=6)
    assert not learner.update.differentiated
    assert not list(differences(learner.snapshot(), {"weight": w - 0.1 * w @ x.T @ x / len(x)}))


def test_an_optimizer_with_a_direction_gets_a_line_search():
    def steepest(w, g, **_):
        return -g, g.sum() * 0 + 1

    @op("train.optimizer.steepest", kind="optimizer", direction=steepest)
    def _(w, g, *, lr: Rate = 1.0, max_iter: int = 20, line_search: str = "strong_wolfe"):
        return w - lr * g

    first, second = train(learner_for(CPU, regressor(), "steepest"), [labelled(0)] * 2)[:, 0]
    assert second < 1e-3 * first
    with pytest.raises(InputError, match="steepest needs a loss that is not random"):
        learner_for(CPU, classifier(p=0.5), "steepest")


def test_an_optimizer_can_treat_embeddings_and_the_head_apart():
    @op("train.optimizer.inner", kind="optimizer", outer_config=lambda **_: {"share": 0.0})
    def inner(w, g, *, lr: Rate = 0.1, share: float = 1.0):
        return w - lr * share * g

    model = small_decoder()
    learner, before = learner_for(CPU, model, "inner"), model.initial_arrays(0)
    train(learner, [text(0)])
    after = learner.snapshot()
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {
        "mix.weight"
    }


def keeping(merge, dtype=None):
    def layer(x):
        seen = State("seen", (), dtype=dtype, merge=merge)
        seen.assign(seen.value + 1)
        return x

    return regressor(layer)


def test_how_a_state_is_merged_reaches_the_key():
    assert fingerprint(keeping("sum")) != fingerprint(keeping("mean"))
    assert keeping("sum").placement_sensitive and keeping("mean").placement_sensitive


@pytest.mark.parametrize(("merge", "dtype"), [("mean", "int64"), ("sum", "bool"), ("max", None)])
def test_a_merge_that_cannot_be_made_is_refused(merge, dtype):
    with pytest.raises(InputError, match=f"state seen of .* cannot have merge='{merge}'"):
        keeping(merge, dtype)
