"""Token, regression and multi-label heads, RoBERTa, pairs, and `model.load` of a family's names."""

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose

from plait.errors import InputError
from plait.pipelines.models.templates import template
from tests.pipelines.huggingface.test_export import export, load
from tests.pipelines.models.twins import (
    CONTEXT,
    PROBE,
    TOKENS,
    VOCAB,
    output,
    save_twin,
    stirred,
    their_logits,
)
from tests.weights import read_weights

CLASSIFIER = transformers.AutoModelForSequenceClassification
TAGGER = transformers.AutoModelForTokenClassification
NAMES = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}
HEADS = {
    "tag": (TAGGER, NAMES),
    "regress": (CLASSIFIER, {"num_labels": 1}),
    "multi_label": (CLASSIFIER, {**NAMES, "problem_type": "multi_label_classification"}),
}


def imported(steps, **inputs):
    return steps.run("model.build", {"source": str(steps.folder / "twin")}, **inputs)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *(("tag", name) for name in ("bert", "distilbert", "roberta", "gpt2", "llama")),
        *(("regress", name) for name in ("distilbert", "xlm-roberta", "qwen2")),
        ("multi_label", "bert"),
    ],
)
def test_a_head_comes_in_and_goes_back_with_the_same_logits(task, name, steps, tmp_path):
    auto, keys = HEADS[task]
    twin = save_twin(tmp_path / "twin", name, auto, **keys)
    model = imported(steps)
    assert model.type.task == task and "newly drawn" not in steps.notes
    assert_allclose(output(model), their_logits(twin), **PROBE)
    loaded = load(export(stirred(model), tmp_path / "out"), auto)
    assert (type(loaded), loaded.config.id2label) == (type(twin), twin.config.id2label)
    assert_allclose(their_logits(loaded), output(model), **PROBE)


def test_roberta_skips_its_pad_token_in_numbering_positions(steps, tmp_path):
    twin = save_twin(tmp_path / "twin", "roberta", CLASSIFIER)
    tokens = np.tile(TOKENS, 2)
    tokens[0, 3] = 1
    model = imported(steps)
    assert model.type.context == tokens.shape[1] == CONTEXT
    for backend in ("cpu", "xla"):
        found = output(model, tokens=tokens, backend=backend)
        assert_allclose(found, their_logits(twin, tokens), **PROBE)


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta"])
def test_a_tagger_that_is_made_a_classifier_has_its_familys_head(name, steps, tmp_path):
    save_twin(tmp_path / "twin", name, transformers.AutoModelForMaskedLM)
    tagger = imported(steps, data=steps.read("a.conll", "a\tO\nb\tB-X\n", task="tag"))
    assert not any(name.startswith("pooler") for name in read_weights(tagger))
    labelled = steps.read("a.csv", "text,label\nx,a\ny,b\n", text="text", label="label")
    model = steps.run("model.build", {"source": str(tagger.path)}, data=labelled)
    loaded = load(export(model, tmp_path / "out"), CLASSIFIER)
    assert_allclose(their_logits(loaded), output(model), **PROBE)


def test_other_entities_get_a_new_head_and_the_same_keep_theirs(steps, tmp_path):
    twin = save_twin(tmp_path / "twin", "bert", TAGGER, **NAMES)
    other = imported(steps, data=steps.read("a.conll", "a\tO\nb\tB-Y\n", task="tag"))
    assert other.type.labels == ("B-Y", "O")
    same = imported(steps, data=steps.read("b.conll", "a\tO\nb\tB-X\n", task="tag"))
    assert_allclose(output(same), their_logits(twin), **PROBE)


def test_a_taggers_lora_is_an_adapter_for_peft(steps, tmp_path):
    import peft

    save_twin(tmp_path / "twin", "roberta", TAGGER, **NAMES)
    model = stirred(steps.run("model.lora", {"rank": 2}, model=imported(steps)), "lora")
    folder = export(model, tmp_path / "out", "--adapter")
    loaded = peft.AutoPeftModelForTokenClassification.from_pretrained(folder).eval()
    assert_allclose(their_logits(loaded), output(model), **PROBE)


def own_graph(steps, name, **settings):
    sizes = {"vocab": VOCAB, "layers": 2, "heads": 4, "width": 16, "context": CONTEXT}
    return steps.run("model.build", {**template(name), **sizes, **settings})


def test_load_knows_a_familys_names_and_how_it_lays_out_matrices(steps, tmp_path):
    twin = save_twin(folder := tmp_path / "twin", "gpt2")
    gelu = {"op": "activation.gelu", "config": {"approximate": "tanh"}}
    model = own_graph(steps, "gpt", bias=True, activation=gelu)
    loaded = steps.run("model.load", {"source": str(folder)}, model=model)
    assert_allclose(output(loaded), their_logits(twin), **PROBE)

    shallow = own_graph(steps, "gpt", bias=True, layers=1)
    with pytest.raises(InputError, match=r"nothing takes transformer\.h\.1\."):
        steps.run("model.load", {"source": str(folder)}, model=shallow)
    rename = {"transformer.h.1.ln_1": "layers.0.attn_norm"}
    config = {"source": str(folder), "rename": rename, "strict": False}
    weights = read_weights(steps.run("model.load", config, model=shallow))
    first, second = twin.transformer.h
    assert_allclose(weights["layers.0.attn_norm.bias"], second.ln_1.bias.detach())
    assert_allclose(weights["layers.0.mlp.up.weight"], first.mlp.c_fc.weight.detach().T)


def test_load_refuses_a_head_for_other_classes(steps, tmp_path):
    save_twin(folder := tmp_path / "twin", "bert", CLASSIFIER, id2label={0: "y", 1: "n"})
    data = steps.read("a.csv", "text,label\nx,n\ny,y\n", text="text", label="label")
    model = steps.run("model.build", {"source": str(folder), "new_head": True}, data=data)
    with pytest.raises(InputError, match="is for the classes"):
        steps.run("model.load", {"source": str(folder)}, model=model)
