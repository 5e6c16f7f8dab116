"""Each edit does what its formula says, and leaves the rest of the model alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from plait.errors import InputError
from plait.pipelines.context import Setting
from plait.pipelines.models.folder import open_model
from plait.pipelines.models.templates import template
from plait.pipelines.step import find_step
from tests.pipelines.models.twins import PROBE, built, output, stirred
from tests.weights import read_weights

WIDTH = 16
READ = {"mode": "read", "target": "activations"}


def size(model):
    return sum(array.size for array in read_weights(model).values())


def changed(before, after):
    old, new = read_weights(before), read_weights(after)
    return {name for name in old if not np.array_equal(old[name], new[name])}


def refusal(op, config, **inputs):
    """The error that compiling gives, before anything has run."""
    with pytest.raises(InputError) as raised:
        types = {name: artifact.type for name, artifact in inputs.items()}
        find_step(op).model_validate(config).check(Setting(), **types)
    return str(raised.value)


def trained(steps, model):
    text = steps.read("a.txt", "the quick brown fox jumps over the lazy dog. " * 4)
    tokens = steps.encode(text, steps.train(text, "byte"))
    optimizer = {"op": "train.optimizer.adamw", "lr": 0.02, "weight_decay": 0.1}
    steps.events.clear()
    config = {"steps": 8, "batch_size": 4, "log_every": 1, "optimizer": optimizer}
    return steps.run("train.fit", config, model=model, data=tokens)


def losses(steps):
    logged = (getattr(event, "values", {}) for event in steps.events)
    return [values["train/loss"] for values in logged if "train/loss" in values]


def test_frozen_weights_stay_and_have_no_optimizer_state(steps):
    config = {"pattern": "layers", "except": "layers.1.mlp"}
    model = steps.run("model.freeze", config, model=built(steps))
    after = trained(steps, model)
    moved = {n for n in read_weights(model) if not n.startswith("layers") or "1.mlp." in n}
    assert changed(model, after) == moved
    state = load_file(after.path / "optimizer.safetensors")
    assert {name.split(".", 1)[1].rpartition(".")[0] for name in state} == moved
    thawed = steps.run("model.freeze", {"frozen": False}, model=after)
    assert thawed.type.graph().trainable == tuple(thawed.type.graph().parameters)


def test_a_tied_weight_is_frozen_by_either_name(steps):
    model = steps.run("model.freeze", {"pattern": "head"}, model=built(steps))
    assert model.type.frozen == ("embed.weight",)


@pytest.mark.parametrize("name", ["gpt", "llama", "mixtral"])
def test_lora_starts_as_nothing_and_trains_alone(name, steps):
    base = built(steps, name)
    model = steps.run("model.lora", {"rank": 3}, model=base)
    assert_array_equal(output(model), output(base))
    assert size(model) - size(base) == 2 * 2 * 3 * (WIDTH + WIDTH)
    after = trained(steps, model)
    assert changed(model, after) == read_weights(model).keys() - read_weights(base).keys()


def test_lora_on_a_fused_layer_changes_only_queries_and_values(steps):
    base = built(steps)
    model = stirred(steps.run("model.lora", {"rank": 2, "alpha": 5}, model=base), "lora")
    merged = steps.run("model.lora", {"merge": True}, model=model)
    name, arrays = "layers.1.attn.qkv", read_weights(model)
    q, k, v = np.split(read_weights(merged)[f"{name}.weight"] - arrays[f"{name}.weight"], 3)
    assert not k.any()
    for part, change in (("q", q), ("v", v)):
        a, b = (arrays[f"{name}.{part}.lora_{factor}.weight"] for factor in "ab")
        assert_allclose(change, 2.5 * b @ a, atol=1e-6)
    assert_allclose(output(merged), output(model), **PROBE)
    assert merged.type == base.type


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_merging_into_a_tied_head_unties_it(precision, tolerance, steps):
    config = {"targets": ["head", "**.up"], "rank": 2, "alpha": 7}
    model = stirred(steps.run("model.lora", config, model=built(steps)), "lora")
    merged = steps.run("model.lora", {"merge": True}, model=model)
    assert_array_equal(read_weights(merged)["embed.weight"], read_weights(model)["embed.weight"])
    before, after = (output(m, precision=precision) for m in (model, merged))
    assert np.linalg.norm(after - before) < tolerance * np.linalg.norm(before)


def test_a_merge_that_would_change_the_model_is_refused(steps):
    adapted = steps.run("model.adapter", {"at": "**.mlp.up"}, model=built(steps))
    wrapped = steps.run("model.lora", {"targets": "layers.0.mlp.up"}, model=adapted)
    assert "an earlier edit" in refusal("model.lora", {"merge": True}, model=wrapped)
    graph = template("gpt")["graph"]
    graph["layers"]["config"]["share_weights"] = True
    shared = steps.run("model.lora", {"targets": "layers.0.mlp"}, model=built(steps, graph=graph))
    assert "several layers share" in refusal("model.lora", {"merge": True}, model=shared)


@pytest.mark.parametrize("name", ["gpt", "mixtral"])
def test_an_adapter_starts_as_the_identity_and_learns(name, steps):
    base = built(steps, name)
    model = steps.run("model.adapter", {"at": "layers.*", "reduction": 5}, model=base)
    assert_array_equal(output(model), output(base))
    assert size(model) - size(base) == 2 * (2 * WIDTH * 3 + WIDTH + 3)
    after = trained(steps, model)
    assert losses(steps)[-1] < losses(steps)[0] - 0.1
    assert all(".adapter." in name for name in changed(model, after))


def test_an_adapter_follows_its_formula(steps):
    base = steps.run("model.graft", READ | {"at": "norm"}, model=built(steps))
    model = stirred(
        steps.run("model.adapter", {"at": "norm", "reduction": 4}, model=base), "adapter"
    )
    h, w = output(base, "norm"), read_weights(model)
    low = np.maximum(h @ w["norm.adapter.down.weight"].T + w["norm.adapter.down.bias"], 0)
    expected = h + low @ w["norm.adapter.up.weight"].T + w["norm.adapter.up.bias"]
    assert_allclose(output(model, "norm"), expected, **PROBE)


def test_grafting_weights(steps):
    model, donor = built(steps), stirred(built(steps), seed=2)

    def graft(**config):
        return steps.run("model.graft", config, model=model, donor=donor)

    assert_array_equal(output(graft(at="**")), output(donor))
    assert not changed(model, graft(at="**", strength=0))
    own, theirs = (read_weights(m) for m in (model, donor))
    for mode, kept in (("copy", 0.75), ("add", 1)):
        mixed = graft(**{"at": "layers.0.mlp", "from": "layers.1.mlp"}, mode=mode, strength=0.25)
        assert changed(model, mixed) == {"layers.0.mlp.up.weight", "layers.0.mlp.down.weight"}
        expected = kept * own["layers.0.mlp.up.weight"] + 0.25 * theirs["layers.1.mlp.up.weight"]
        assert_allclose(read_weights(mixed)["layers.0.mlp.up.weight"], expected, atol=1e-7)
    read = steps.run("model.graft", {"at": "norm", "mode": "read"}, model=model)
    assert_array_equal(load_file(read.path / "read.safetensors")["norm.weight"], own["norm.weight"])
    ones = steps.run("model.graft", {"at": "norm", "tensor": [1] * WIDTH}, model=model)
    assert (read_weights(ones)["norm.weight"] == 1).all()


def test_grafting_activations(steps, tmp_path):
    model = built(steps)
    donor = stirred(steps.run("model.lora", {}, model=built(steps, "llama")), seed=2)
    config = {"target": "activations", "at": "layers.1", "from": "layers.0", "strength": 0.25}
    mixed = steps.run("model.graft", config, model=model, donor=donor)

    def at(path, artifact):
        return output(steps.run("model.graft", READ | {"at": path}, model=artifact), path)

    expected = 0.75 * at("layers.1", model) + 0.25 * at("layers.0", donor)
    assert_allclose(at("layers.1", open_model(mixed.path)), expected, **PROBE)
    assert mixed.type.graph().trainable == model.type.graph().trainable
    whole = steps.run(
        "model.graft", {"target": "activations", "at": "head"}, model=model, donor=donor
    )
    assert_allclose(output(whole), output(donor), **PROBE)

    np.save(tmp_path / "steer.npy", steer := np.arange(WIDTH))
    config = {"target": "activations", "at": "norm", "mode": "add", "strength": 2}
    steered = steps.run(
        "model.graft", config | {"tensor": str(tmp_path / "steer.npy")}, model=model
    )
    assert_allclose(at("norm", steered), at("norm", model) + 2 * steer, **PROBE)


@pytest.mark.parametrize("position", ["before", "after"])
def test_inserting_and_removing_again(position, steps):
    base, at = built(steps), "layers.*.mlp"
    insert = {"action": "insert", "at": at, "position": position}
    identity = {"op": "math.dropout", "config": {"p": 0}}
    same = steps.run("model.surgery", insert | {"graph": identity}, model=base)
    assert_array_equal(output(same), output(base))
    deeper = steps.run("model.surgery", insert | {"graph": "feed_forward"}, model=base)
    assert size(deeper) - size(base) == 2 * 8 * WIDTH**2
    assert not np.allclose(output(deeper), output(base))
    back = steps.run("model.surgery", {"action": "remove", "at": f"{at}.new"}, model=deeper)
    assert_array_equal(output(back), output(base))
    assert size(back) == size(base)


@pytest.mark.parametrize("name", ["gpt", "mixtral"])
def test_removing_a_layer_equals_a_model_built_without_it(name, steps):
    cut = steps.run(
        "model.surgery", {"action": "remove", "at": "layers.0"}, model=built(steps, name)
    )
    load = {"source": str(cut.path), "rename": {"layers.1": "layers.0"}}
    shallow = steps.run("model.load", load, model=built(steps, name, layers=1))
    assert_array_equal(output(cut), output(shallow))


def test_replacing_equals_a_model_built_that_way(steps):
    base = built(steps)
    config = {"action": "replace", "at": "**.act", "graph": "activation.relu"}
    relu = built(steps, activation={"op": "activation.relu"})
    assert_array_equal(output(steps.run("model.surgery", config, model=base)), output(relu))
    table = {"op": "embedding.token", "config": {"vocab_size": "$vocab", "d_model": "$width"}}
    new = steps.run(
        "model.surgery", {"action": "replace", "at": "embed", "graph": table}, model=base
    )
    assert_array_equal(read_weights(new)["head.weight"], read_weights(base)["embed.weight"])


def test_loading_binds_by_name_and_lists_every_fault(steps, tmp_path):
    model, saved = built(steps), stirred(built(steps), seed=2)
    arrays = {f"net.{n}".replace("layers", "h"): a for n, a in read_weights(saved).items()}
    save_file(arrays, file := tmp_path / "theirs.safetensors")
    config = {"source": str(file), "rename": {"net.h.*": "layers.*", "net": ""}}
    assert not changed(saved, steps.run("model.load", config, model=model))
    assert_array_equal(output(steps.run("model.load", {"source": str(saved.path)})), output(saved))

    arrays["net.extra"] = arrays.pop("net.norm.weight")
    save_file(arrays, file)
    assert "lacks norm.weight; nothing takes net.extra" in refusal(
        "model.load", config, model=model
    )
    loose = steps.run("model.load", config | {"strict": False}, model=model)
    assert changed(saved, loose) == {"norm.weight"}
    save_file(arrays | {"net.norm.weight": np.ones(3, "float32")}, file)
    assert "[3], not [16]" in refusal("model.load", config | {"strict": False}, model=model)


WIDER = {"op": "projection.linear", "config": {"out_features": 5}}


@pytest.mark.parametrize(
    ("op", "config", "message"),
    [
        ("model.freeze", {"pattern": "layer"}, "matches nothing"),
        ("model.lora", {"targets": "norm"}, "matches nothing"),
        ("model.lora", {"merge": True}, "no LoRA"),
        ("model.adapter", {"at": "layers.7"}, "matches no node"),
        ("model.adapter", {"at": "layers.0.attn.qkv"}, "outputs q, k, v"),
        ("model.surgery", {"action": "remove", "at": "layers.0.mlp.up"}, "cannot remove"),
        (
            "model.surgery",
            {"action": "insert", "at": "layers.0.mlp", "graph": WIDER},
            "layers.0.sum",
        ),
        ("model.graft", {"at": "norm"}, "donor"),
        ("model.graft", {"at": "norm", "tensor": [1, 2]}, "the graft is [2]"),
        ("model.graft", {"at": "norm", "tensor": [1, 2], "target": "activations"}, "graft is [2]"),
    ],
)
def test_a_wrong_edit_is_refused_when_compiling(op, config, message, steps):
    assert message in refusal(op, config, model=built(steps))


def test_a_donor_must_fit(steps):
    model, graft = built(steps), {"at": "layers"}
    for settings, message in [
        ({"layers": 1}, "has no"),
        ({"layers": 3}, "no counterpart"),
        ({"hidden": 8}, "the graft is"),
    ]:
        assert message in refusal("model.graft", graft, model=model, donor=built(steps, **settings))
