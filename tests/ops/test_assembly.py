"""Models written as data: what they expand to, and how each kind of mistake is reported."""

import numpy as np
import pytest

from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend
from plait.errors import InputError
from plait.ops.assembly import assemble, build_graph, refuse_unused_settings
from plait.ops.expressions import resolve
from plait.ops.findings import UNKNOWN
from plait.ops.schema import validate
from plait.ops.spec import ModelSpec
from plait.ops.tracing import Tracer


def linear(source, width=4, **config):
    return {"op": "projection.linear", "in": source, "config": {"out_features": width, **config}}


def spec(graph, **more):
    inputs = {"x": {"shape": ["batch", 4]}}
    outputs = {"y": list(graph)[-1]}
    return validate(
        ModelSpec, {"inputs": inputs, "graph": graph, "outputs": outputs, **more}, "model"
    )


def repeated(**config):
    graph = {"stack": {"op": "control.repeat", "in": "x", "config": {"body": "layer", **config}}}
    layer = {
        "graph": {"dense": linear("x", bias=False), "sum": {"op": "math.add", "in": ["x", "dense"]}}
    }
    return build_graph(spec(graph, definitions={"layer": layer}))


@pytest.mark.parametrize("shared", [False, True])
def test_a_repeat_equals_the_layers_unrolled_by_hand(shared):
    graph = repeated(count=3, share_weights=shared)
    weights = graph.initial_arrays(seed=0)
    assert list(weights) == [f"stack.{i}.dense.weight" for i in range(1 if shared else 3)]
    expected = x = np.random.default_rng(0).normal(size=(2, 4))
    for i in range(3):
        expected = expected + expected @ weights[f"stack.{0 if shared else i}.dense.weight"].T
    found = open_backend(BackendChoice()).run(graph, {"x": x, **weights})["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_first_weights_depend_on_the_seed_and_the_name_alone():
    few, many = repeated(count=1), repeated(count=3)
    name = "stack.0.dense.weight"
    np.testing.assert_array_equal(few.initial_arrays(1)[name], many.initial_arrays(1)[name])
    assert (few.initial_arrays(1)[name] != few.initial_arrays(2)[name]).all()
    assert (many.initial_arrays(1)[name] != many.initial_arrays(1)["stack.1.dense.weight"]).all()


def test_a_tied_weight_starts_as_its_owner_says_whichever_comes_first():
    graph = {"a": linear("x", init=1, bias=False), "b": linear("a", init=2, bias=False)}
    weights = build_graph(spec(graph, tie={"a.weight": "b.weight"})).initial_arrays(0)
    assert {name: set(w.flat) for name, w in weights.items()} == {"b.weight": {2}}


def test_nodes_may_come_in_any_order_and_be_switched_off():
    graph = {"b": linear("a", 3), "a": {**linear("x", 7), "when": "$wide"}, "c": linear("b", 2)}
    for wide, shape in ((True, (3, 7)), (False, (3, 4))):
        assert build_graph(spec(graph, wide=wide)).parameters["b.weight"].value.shape == shape


def test_a_definition_has_settings_of_its_own_and_a_slot_swaps_one_part():
    block = {
        "config": {"size": 1},
        "graph": {"up": linear("x", "2 * $size"), "act": {"slot": "act", "in": "up"}},
    }
    graph = {"block": {"op": "block", "in": "x", "config": {"size": "$width + 1"}}}
    built = build_graph(
        spec(graph, definitions={"block": block}, width=2, act={"op": "math.softmax"})
    )
    assert built.outputs["y"].shape[1] == 6
    assert built.sites["block.act"].op == "math.softmax"


ADD = {"op": "math.add"}
MISTAKES = [
    ({"a": {"op": "math.ad", "in": ["x", "x"]}}, {}, r"model.a: unknown op.*\n.*'math.add'"),
    ({"a": linear("x", bais=True)}, {}, r"model.a \(projection.linear\): bais: unknown.*\n.*'bias'"),
    ({"a": linear("x", "wide")}, {}, r"model.a .*out_features: should be a valid integer"),
    ({"a": linear("x", True)}, {}, r"out_features: expected a number"),
    ({"a": linear("x", in_features=5)}, {}, r"in_features is 5, but the input has 4"),
    ({"a": linear("y")}, {}, r"model.a: unknown node 'y'"),
    ({"a": linear("x.q")}, {}, r"x has no output 'q'"),
    ({"a": linear("x", 3), "b": {**ADD, "in": ["x", "a"]}}, {}, r"model.b .*\[batch, 4\] and \[batch, 3\]"),
    ({"a": linear("b"), "b": linear("a")}, {}, r"cycle: a -> b -> a"),
    ({"a": {**ADD, "in": "x"}}, {}, r"model.a \(math.add\): wrong inputs.*'b'"),
    ({"a": {"op": "projection.fused_qkv", "in": "x", "config": {"d_q": 2}}, "b": linear("a")}, {}, r"q, k, v"),
    ({"a": linear("x", "$widht")}, {"width": 2}, r"unknown setting \$widht\n.*'width'"),
    ({"a": linear("x")}, {"tie": {"a.weigth": "a.bias"}}, r"model.tie: .*\n.*'a.weight'"),
    ({"a": linear("x", 3), "b": linear("a")}, {"tie": {"b.weight": "a.weight"}}, r"b.weight is .*tied to"),
    ({"a": {"op": "me", "in": "x"}}, {"definitions": {"me": {"graph": {"b": {"op": "me", "in": "x"}}}}}, r"nested deeper"),
    ({"a": {"op": "control.repeat", "in": "x", "config": {"count": 10**9}}}, {}, r"count: .*10000"),
    ({"a": {"op": "train.optimizer.adamw", "in": ["x", "x"]}}, {}, r"is an optimizer"),
    ({"a": {**ADD, "in": [None, "x"]}}, {}, r"model.a \(math.add\): input a is null"),
    ({"x": linear("x")}, {}, r"model.x: 'x' names both"),
    ({"a": {"opp": "math.add"}}, {}, r"model.graph.a.opp: unknown key"),
]  # fmt: skip


@pytest.mark.parametrize(("graph", "more", "message"), MISTAKES)
def test_a_mistake_is_reported_with_its_place(graph, more, message):
    with pytest.raises(InputError, match=message):
        build_graph(spec(graph, **more))


def places(graph, **more):
    with pytest.raises(InputError) as raised:
        build_graph(spec(graph, **more))
    errors = [raised.value, *raised.value.others]
    assert str(raised.value).count("\nerror: ") == len(errors) - 1
    return [error.place.split()[0] for error in errors]


def test_every_mistake_is_reported_and_none_that_only_follows_from_another():
    graph = {
        "narrow": linear("x", 3),
        "shapes": {**ADD, "in": ["x", "narrow"]},
        "after": linear("shapes.q"),
        "typo": linear("after", bais=True),
        "loop": linear("loop"),
        "lost": linear("$nowhere"),
        "last": {**ADD, "in": ["typo", "loop"]},
    }
    found = places(graph, tie={"after.weight": "typo.weight"}, outputs={"y": "lats"})
    assert set(found) == {
        f"model.{name}" for name in ("shapes", "typo", "loop", "lost", "outputs.y")
    }


@pytest.mark.parametrize("first", ["math.neg", "math.nag"])
def test_a_mistake_in_a_repeat_is_reported_once_even_behind_another(first):
    layer = {"graph": {"spare": linear("x", bais=True), "dense": linear("x")}}
    stack = {"op": "control.repeat", "in": "first", "config": {"count": 5, "body": "layer"}}
    graph = {"first": {"op": first, "in": "x"}, "stack": stack}
    expected = (
        ["model.stack.0.spare"] if first == "math.neg" else ["model.first", "model.stack.spare"]
    )
    assert places(graph, definitions={"layer": layer}) == expected


def test_what_does_not_depend_on_a_mistake_keeps_its_shape():
    pair = {"graph": {"good": linear("x", 3), "bad": linear("x", -1)}, "output": ["good", "bad"]}
    graph = {"pair": {"op": "pair", "in": "x"}, "a": linear("pair.0", 7), "b": linear("pair.1")}
    _, findings = assemble(spec(graph, definitions={"pair": pair}), {}, Tracer())
    assert [fault.path for fault in findings.faults] == ["pair.bad"]
    assert str(findings.results["a"].type) == "float32[batch, 7]"
    assert findings.results["b"] is UNKNOWN


def test_a_definition_that_uses_itself_twice_is_refused_at_once():
    me = {"graph": {"a": {"op": "me", "in": "x"}, "b": {"op": "me", "in": "a"}}}
    assert len(places({"a": {"op": "me", "in": "x"}}, definitions={"me": me})) == 2


def test_a_null_takes_out_a_definitions_node_and_a_named_input():
    block = {"graph": {"a": linear({"x": "x", "mask": None}, 3), "b": None}}
    graph = {"block": {"op": "block", "in": {"x": "x", "mask": None}}}
    assert build_graph(spec(graph, definitions={"block": block})).outputs["y"].shape[1] == 3


def test_a_setting_that_nothing_reads_is_refused():
    with pytest.raises(InputError, match=r"model.widht: nothing .*\n.*'width'"):
        refuse_unused_settings(spec({"a": linear("x", "$width")}, width=2, widht=3), "model")


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system($a)",
        "$a.__class__",
        "[$a for _ in 'x']",
        "'x' * $a",
        "9 ** 9 ** 9 * $a",
        "$loop",
    ],
)
def test_an_expression_is_arithmetic_and_nothing_else(text):
    with pytest.raises(InputError):
        resolve(text, {"a": 2, "loop": "$loop + 1"})
