"""Real models from the hub, held to the figures that transformers gives."""

import pytest
import torch
import transformers

from plait.cli import main
from tests.launching import run_inline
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
