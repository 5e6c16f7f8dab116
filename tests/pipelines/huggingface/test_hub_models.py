"""Real models from the hub, held to the figures that transformers gives."""

import json

import numpy as np
import pytest
import torch
import transformers

import plait
from plait.cli import main
from tests.launching import run_inline
from tests.pipelines.models.twins import output
from tests.pipelines.steps import BERT, GPT2


def test_distilgpt2_has_its_known_perplexity(folder, real_data, on_hub):
    text = (real_data / "wikitext2-test.txt").read_text("utf-8")[:20_000]
    (folder / "wiki.txt").write_text(text, "utf-8")
    source = f"model.source={on_hub(GPT2)}"
    trial = run_inline("experiment=evaluate_lm", source, "data.path=wiki.txt", "bench.context=256")
    assert trial.result.metrics["validation/count"] == 4768
    assert trial.result.metrics["validation/perplexity"] == pytest.approx(62.509, rel=1e-4)


def test_distilgpt2_writes_the_same_greedy_text(on_hub, capsys):
    prompt = "The capital of France is"
    tokenizer = transformers.AutoTokenizer.from_pretrained(on_hub(GPT2))
    twin = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    ids = twin.generate(
        torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=20, do_sample=False
    )
    capsys.readouterr()
    assert main(["generate", GPT2, "--prompt", prompt, "--max-tokens", "20"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(ids[0]) + "\n"


@pytest.mark.long
def test_the_sst2_classifier_has_its_known_scores(folder, real_data, on_hub):
    data = [f"data.path={real_data / 'sst2-dev.tsv'}", "data.text=0", "data.label=1"]
    trial = run_inline("experiment=evaluate_classifier", f"model.source={on_hub(BERT)}", *data)
    assert trial.result.metrics["validation/count"] == 872
    assert trial.result.metrics["validation/accuracy"] == pytest.approx(790 / 872)
    assert trial.result.metrics["validation/f1"] == pytest.approx(0.9059, abs=5e-5)


@pytest.mark.long
def test_the_ner_model_gives_transformers_tags(folder, real_data, on_hub):
    name, file = on_hub("dslim/bert-base-NER"), real_data / "wnut17-dev.conll"
    assert main(["predict", name, str(file), "--out", "tagged.jsonl"]) == 0
    rows = list(map(json.loads, (folder / "tagged.jsonl").read_text("utf-8").splitlines()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    twin = transformers.AutoModelForTokenClassification.from_pretrained(name)
    assert len(rows) == 1009
    for row in rows:
        words = row["words"]
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            ids = twin(**inputs).logits[0].argmax(1).tolist()
        starts = (inputs.word_to_tokens(number).start for number in range(len(words)))
        assert row["prediction"] == [twin.config.id2label[ids[start]] for start in starts]


@pytest.mark.long
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_roberta_gives_transformers_hidden_states(name, steps, on_hub):
    tokenizer = transformers.AutoTokenizer.from_pretrained(on_hub(name))
    inputs = tokenizer(["Plait läuft.", "A longer text, of more words."], padding=True)
    tokens, mask = np.array(inputs["input_ids"]), np.array(inputs["attention_mask"], bool)
    with torch.no_grad():
        twin = transformers.AutoModel.from_pretrained(name)
        expected = twin(torch.tensor(tokens), torch.tensor(mask))[0].numpy()
    model = steps.run("model.build", {"source": name})
    for backend in ("cpu", "xla"):
        found = output(model, "hidden", tokens, mask, backend)
        np.testing.assert_allclose(found[mask], expected[mask], atol=1e-4)


@pytest.mark.long
def test_a_cross_encoder_scores_pairs_as_in_transformers(folder, on_hub):
    name = on_hub("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [("Who wrote Emma?", "Emma is by Jane Austen."), ("Who wrote Emma?", "It rains.")]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        pairs, padding=True, return_tensors="pt"
    )
    twin = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    rows = plait.load(name).predict([{"q": q, "a": a} for q, a in pairs], columns=["q", "a"])
    expected = twin(**inputs).logits[:, 0].tolist()
    assert [row["prediction"] for row in rows] == pytest.approx(expected, abs=1e-4)
