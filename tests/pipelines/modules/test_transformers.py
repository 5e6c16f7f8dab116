"""A transformers model of a family that Plait has no template for."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from plait.cli import main
from plait.errors import InputError
from tests.launching import AWKWARD_LABELS, run_inline, series, write_topics
from tests.pipelines.models.twins import END, TOKENS, VOCAB, byte_tokenizer, their_logits
from tests.pipelines.modules.training import TEXT, examples_of, folder_of, plain_loop, tensors

CAUSAL = "transformers.AutoModelForCausalLM.from_pretrained"
CLASSIFIER = "transformers.AutoModelForSequenceClassification.from_pretrained"
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 64, "pad_token_id": END}
ROWS = ["data.path=topics.csv", "data.text=text", "data.label=label"]


def publish(folder, auto=transformers.AutoModelForCausalLM, **changes):
    config = transformers.GPTNeoXConfig(vocab_size=VOCAB, eos_token_id=END, **SIZES, **changes)
    torch.manual_seed(1)
    (model := auto.from_config(config)).save_pretrained(folder / "published")
    byte_tokenizer().save(str(folder / "published/tokenizer.json"))
    (folder / "published/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return model


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.long)])
def test_it_trains_with_its_own_tokenizer_and_then_stands_alone(choose, folder, wrapped):
    theirs = publish(folder, tie_word_embeddings=True)
    loading = {"_target_": CAUSAL, "pretrained_model_name_or_path": "published"}
    chosen = choose("nets.Wrapper", backbone=loading) if wrapped else choose(CAUSAL, **loading)
    trial = run_inline(*TEXT, chosen)
    assert "tokenizer" not in trial.plan.steps
    assert series(trial, "train/loss") == pytest.approx(
        plain_loop(theirs, examples_of(trial)), 1e-5
    )

    shutil.rmtree(folder / "published")
    assert "from_pretrained" not in (folder_of(trial) / "model.json").read_text()
    status = main(["export", str(folder_of(trial)), "--out", "out", "--imports", "transformers"])
    assert status == (2 if wrapped else 0)
    if not wrapped:
        exported = transformers.AutoModelForCausalLM.from_pretrained("out")
        assert their_logits(exported) == pytest.approx(their_logits(theirs, TOKENS), abs=1e-4)


@pytest.mark.long
def test_a_trained_classifier_keeps_the_order_of_its_own_labels(choose, folder):
    labels = sorted(AWKWARD_LABELS, reverse=True)
    auto = transformers.AutoModelForSequenceClassification
    theirs = publish(folder, auto, id2label=dict(enumerate(labels)), initializer_range=0.5).eval()
    write_topics(folder)
    trial = run_inline(
        "experiment=evaluate_classifier", choose(CLASSIFIER, _args_=["published"]), *ROWS
    )
    examples = examples_of(trial, "validation", context=None)
    batch = tensors(examples.batch(range(len(examples))))
    logits = theirs(batch["tokens"], attention_mask=batch["mask"].long()).logits
    loss = F.cross_entropy(logits, 2 - batch["label"])
    assert trial.result.metrics["validation/loss"] == pytest.approx(loss.item(), 1e-5)


@pytest.mark.long
def test_a_new_classifier_gets_the_datas_classes_and_is_not_scored_untrained(choose, folder):
    publish(folder)
    write_topics(folder)
    chosen = [choose(CLASSIFIER, _args_=["published"]), *ROWS]
    model = run_inline("experiment=classify", *chosen, "train.steps=1").records["train"].type
    assert model.module.interface.parameters["score.weight"].shape == (3, 16)
    with pytest.raises(InputError, match="would be newly drawn"):
        run_inline("experiment=evaluate_classifier", *chosen)


@pytest.mark.long
def test_a_pretrained_backbone_is_not_fed_another_tokenizers_ids(choose, folder):
    publish(folder)
    with pytest.raises(InputError, match="holds the pretrained published, but is given another"):
        run_inline(*TEXT, choose("nets.Wrapper", backbone="published"))


def test_pickled_weights_and_a_longer_window_are_refused(choose, folder):
    publish(folder)
    chosen = choose(CAUSAL, _args_=["published"])
    with pytest.raises(InputError, match="is 65, but the model takes 64 tokens"):
        run_inline(*TEXT, chosen, "train.context=65")
    (folder / "published/model.safetensors").rename(folder / "published/pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are not read"):
        run_inline(*TEXT, chosen)
