"""Imported models compute what transformers computes, however their weights were saved."""

import json

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from plait.errors import InputError
from plait.pipelines.building.build import Build
from plait.pipelines.huggingface.configs import config_of
from plait.pipelines.huggingface.families import MIXTRAL
from tests.pipelines.models.twins import (
    DECODERS,
    ENCODERS,
    END,
    PROBE,
    TOKENS,
    backend_named,
    output,
    save_twin,
    their_logits,
)
from tests.weights import read_weights

CLASSIFIER = transformers.AutoModelForSequenceClassification
MASK = np.arange(12) < np.array([[12], [5]])


def imported(steps, folder, **settings):
    return steps.run("model.build", {"source": str(folder), **settings})


def rewrite(folder, change):
    arrays = change(load_file(folder / "model.safetensors"))
    save_file(arrays, folder / "model.safetensors")


def reconfigure(folder, keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))


@pytest.mark.parametrize("name", DECODERS)
def test_decoders_give_the_same_logits(name, steps, tmp_path):
    twin = save_twin(tmp_path / "twin", name)
    model = imported(steps, tmp_path / "twin")
    for backend in ("cpu", "xla"):
        assert_allclose(output(model, backend=backend), their_logits(twin), **PROBE)
    assert steps.metrics["model/parameters"] == twin.num_parameters()


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_classifiers_agree_and_never_pool_padding(name, steps, tmp_path):
    twin = save_twin(tmp_path / "twin", name, CLASSIFIER, id2label={0: "z", 1: "a", 2: "m"})
    model = imported(steps, tmp_path / "twin")
    assert model.type.labels == ("z", "a", "m")
    right = np.where(MASK, TOKENS, END)
    expected = their_logits(twin, right, attention_mask=MASK)
    assert_allclose(output(model, tokens=right, mask=MASK), expected, **PROBE)
    assert_allclose(output(model, tokens=TOKENS[1:, :5]), expected[1:], **PROBE)
    left = np.stack([right[0], np.roll(right[1], 7)])
    assert_allclose(output(model, tokens=left, mask=MASK[:, ::-1]), expected, **PROBE)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_without_a_head_gives_its_hidden_states(name, steps, tmp_path):
    twin = save_twin(tmp_path / "twin", name, transformers.AutoModel)
    expected = twin(torch.tensor(TOKENS), torch.tensor(MASK)).last_hidden_state.detach().numpy()
    found = output(imported(steps, tmp_path / "twin"), "hidden", mask=MASK)
    assert_allclose(found[MASK], expected[MASK], **PROBE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shards_are_read_exactly(dtype, steps, tmp_path):
    twin = save_twin(tmp_path / "whole", "qwen2").to(dtype)
    twin.save_pretrained(tmp_path / "twin", max_shard_size="6KB")
    shards = sorted((tmp_path / "twin").glob("*.safetensors"))
    assert len(shards) > 2
    arrays = read_weights(imported(steps, tmp_path / "twin"))
    assert_array_equal(arrays["head.weight"], twin.lm_head.weight.float().detach().numpy())
    shards[1].unlink()
    with pytest.raises(InputError, match=shards[1].name):
        imported(steps, tmp_path / "twin")


def test_old_names_are_understood(steps, tmp_path):
    twin = save_twin(tmp_path / "twin", "bert", CLASSIFIER)
    old = lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")  # noqa: E731
    extra = {"bert.embeddings.position_ids": np.arange(24)}
    rewrite(tmp_path / "twin", lambda arrays: {old(n): a for n, a in arrays.items()} | extra)
    assert_allclose(output(imported(steps, tmp_path / "twin")), their_logits(twin), **PROBE)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt2", {"num_attention_heads": 2}),
        ("distilbert", {"num_attention_heads": 1}),
        ("mixtral", {"num_local_experts": 8, "num_experts": 3}),
        ("llama3", {"original_max_position_embeddings": 4}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 30.0}),
    ],
)
def test_a_key_that_overrides_another_does_so_here_too(name, keys, steps, tmp_path):
    auto = CLASSIFIER if name in ENCODERS else transformers.AutoModelForCausalLM
    save_twin(folder := tmp_path / "twin", name, auto)
    reconfigure(folder, keys)
    assert_allclose(
        output(imported(steps, folder)), their_logits(auto.from_pretrained(folder)), **PROBE
    )


def test_a_head_that_is_not_implemented_can_only_be_replaced(steps, tmp_path):
    twin = save_twin(
        folder := tmp_path / "twin", "bert", transformers.AutoModelForQuestionAnswering
    )
    data = steps.read("a.csv", "text,label\nx,a\ny,b\n", text="text", label="label")
    for message in ("BertForQuestionAnswering", "qa_outputs.bias"):
        with pytest.raises(InputError, match=message):
            imported(steps, folder)
        arrays = read_weights(steps.run("model.build", {"source": str(folder)}, data=data))
        assert_array_equal(arrays["embed.weight"], twin.get_input_embeddings().weight.detach())
        assert not np.allclose(arrays["head.weight"], twin.qa_outputs.weight.detach())
        reconfigure(folder, {"architectures": None})


@pytest.mark.parametrize("top_k", [1, 3])
def test_mixtral_trains_on_the_loss_that_transformers_does(top_k, steps, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": top_k}
    twin = save_twin(tmp_path / "twin", "mixtral", router_aux_loss_coef=0.5, **sizes)
    model = imported(steps, tmp_path / "twin")
    labels = np.where(MASK, TOKENS, -100)
    expected = twin(
        torch.tensor(TOKENS),
        torch.tensor(MASK),
        labels=torch.tensor(labels),
        output_router_logits=True,
    ).loss.item()
    targets = np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    inputs = {"tokens": TOKENS, "targets": targets, "mask": MASK}
    found = backend_named("cpu").run(model.type.graph(training=True), read_weights(model) | inputs)
    assert found["loss.sum"].sum() / found["loss.count"].sum() == pytest.approx(expected, rel=1e-5)
    assert config_of(model.type, MIXTRAL)["router_aux_loss_coef"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda a: {n: x for n, x in a.items() if "1.mlp.up" not in n},
            "lack layers.1.mlp.up_proj",
        ),
        (lambda a: a | {"model.layers.2.mlp.up_proj.weight": np.zeros(1)}, "no place.*layers.2"),
        (lambda a: a | {"model.norm.weight": np.zeros(3)}, r"norm.weight is \[3\]"),
        (lambda a: a | {"model.norm.weight": np.zeros(16, "int8")}, "norm.weight is int8"),
        (lambda a: a | {"lm_head.weight": a["model.embed_tokens.weight"] + 1}, "values differ"),
        (lambda a: a | {"lm_head.bias": np.ones(257)}, "lm_head.bias belong to a head"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(change, message, steps, tmp_path):
    save_twin(tmp_path / "twin", "llama")
    rewrite(tmp_path / "twin", change)
    with pytest.raises(InputError, match=message):
        imported(steps, tmp_path / "twin")


def test_pickles_and_damaged_files_are_refused(steps, tmp_path):
    save_twin(folder := tmp_path / "twin", "gpt2")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        imported(steps, folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled"):
        imported(steps, folder)


def test_the_key_follows_the_contents(tmp_path):
    save_twin(folder := tmp_path / "twin", "gpt2")
    keys = [Build(source=str(folder)).identity({})]
    rewrite(folder, lambda arrays: {name: array * 2 for name, array in arrays.items()})
    keys.append(Build(source=str(folder)).identity({}))
    reconfigure(folder, {"n_head": 2})
    assert keys[0] != keys[1] != Build(source=str(folder)).identity({})


def test_settings_beside_source_are_applied_or_refused(steps, tmp_path):
    save_twin(folder := tmp_path / "twin", "gpt2")
    assert imported(steps, folder).type.graph(training=True).placement_sensitive
    assert not imported(steps, folder, dropout=0).type.graph(training=True).placement_sensitive
    for setting, message in [
        ("layers", "weights"),
        ("context", "train.context"),
        ("lyers", "layers"),
    ]:
        with pytest.raises(InputError, match=f"(?s)model.{setting}.*{message}"):
            imported(steps, folder, **{setting: 4})


@pytest.mark.parametrize("name", ["llama3", "bert"])
def test_labelled_data_brings_a_new_head_and_keeps_the_body(name, steps, tmp_path):
    auto = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    twin = save_twin(tmp_path / "twin", name, auto)
    data = steps.read("a.csv", "text,label\nx,a\ny,b\nz,c\n", text="text", label="label")
    plain = imported(steps, tmp_path / "twin")
    for source in (tmp_path / "twin", plain.path):
        arrays = read_weights(steps.run("model.build", {"source": str(source)}, data=data))
        assert arrays["head.weight"].shape == (3, 16)
        assert_array_equal(arrays["embed.weight"], twin.get_input_embeddings().weight.detach())
    assert "newly drawn: head.weight" in steps.notes


def test_a_head_is_kept_only_for_its_own_labels(steps, tmp_path):
    twin = save_twin(folder := tmp_path / "twin", "bert", CLASSIFIER, id2label={0: "y", 1: "n"})
    for labels, kept in (("ny", True), ("ab", False)):
        rows = "text,label\n" + "".join(f"x,{label}\n" for label in labels)
        data = steps.read(f"{labels}.csv", rows, text="text", label="label")
        model = steps.run("model.build", {"source": str(folder)}, data=data)
        assert model.type.labels == (("y", "n") if kept else ("a", "b"))
        assert np.allclose(output(model), their_logits(twin), **PROBE) == kept


def test_another_tokenizer_is_refused(steps, tmp_path):
    save_twin(tmp_path / "twin", "gpt2")
    other = steps.train(steps.read("a.txt", "abc"), "char")
    with pytest.raises(InputError, match="its own tokenizer"):
        steps.run("model.build", {"source": str(tmp_path / "twin")}, tokenizer=other)
