"""`plait peek` shows the batch that training is given, and what of it is scored."""

import re
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from plait.cli import main
from plait.pipelines.models.feed import Feed
from plait.pipelines.tokenization.codec import Codec
from tests.launching import TINY, run_inline, states
from tests.pipelines.models import vision
from tests.pipelines.models.twins import save_twin
from tests.pipelines.steps import jsonl


@pytest.fixture
def peek(folder, capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["peek", *arguments]) == 0
        return capsys.readouterr().out

    return run


def test_it_shows_the_very_batch_of_an_update_and_caches_the_data(peek, monkeypatch):
    shown = re.findall("8 scored\\):\\s(.*?)⟦(.*?)⟧", peek(*TINY, "--update", "2"), re.DOTALL)
    fed, feed = [], Feed.__call__
    monkeypatch.setattr(
        Feed, "__call__", lambda self, batch: fed.append(batch) or feed(self, batch)
    )
    trial = run_inline(*TINY, "train.steps=2", "train.eval_every=0", "train.schedule.warmup=1")
    assert states(trial)["tokens"] == "cached" and len(shown) == 4
    codec = Codec.open(Path(trial.result.steps["tokenizer"].path))
    targets = [
        [codec.decode(row.tolist()) for row in batch["targets"]]
        for batch in fed
        if batch["targets"].min() >= 0
    ]
    assert [scored.replace("↵\n    ", "\n") for _, scored in shown] in targets[1:]


def test_only_responses_are_marked_also_when_packed(peek, folder):
    save_twin(folder / "twin", "llama")
    (folder / "a.jsonl").write_text(jsonl(*({"q": f"{n}+1=", "a": f"{n + 1}"} for n in range(8))))
    rows = ["experiment=lora", "model.source=twin", "data.path=a.jsonl", "data.prompt=q", "data.response=a", "train.context=16"]  # fmt: skip
    for options, each in (([], 1), (["train.pack=true"], 3)):
        text = peek(*rows, *options, "--rows", "9")
        sums = re.findall(r"(\d)\+1=⟦(\d)", text)
        assert sums and all(int(a) + 1 == int(b) for a, b in sums) and ("‖" in text) == (each > 1)


@pytest.mark.parametrize(
    ("overrides", "row", "shown"),
    [
        (
            ["experiment=embed", "data.text=[a,b]"],
            {"a": "xyz", "b": "w"},
            "tokens[1] (1 tokens, 2 of padding): w",
        ),
        (["experiment=tag"], {"words": ["ab", "c"], "tags": ["B-X", "O"]}, "Ġ⟦B-X⟧ a b Ġ⟦O⟧ c"),
        (
            ["experiment=classify", "data.labels=labels"],
            {"text": "t", "labels": ["p", "q"]},
            "⟦p, q⟧",
        ),
        (
            ["experiment=regress", "data.text=[a,b]"],
            {"a": "x", "b": "\x1b", "target": 1.5},
            "⟦1.5⟧",
        ),
    ],
)
@pytest.mark.long
def test_answers_are_shown_by_name(overrides, row, shown, peek, folder):
    save_twin(folder / "twin", "bert", transformers.AutoModel)
    (folder / "a.jsonl").write_text(jsonl(row))
    text = peek(*overrides, "model.source=twin", "data.path=a.jsonl", "data.validation_fraction=0", "steps.bench=null")  # fmt: skip
    assert shown in text and "\x1b" not in text


@pytest.mark.long
def test_images_are_written_as_they_were_augmented(peek, folder):
    vision.save_twin(folder / "twin", "vit")
    vision.write_classes(folder / "photos")
    images = ["experiment=classify_images", "model.source=twin", "data.path=photos"]
    assert re.search("label: ⟦(dark|light)⟧", peek(*images, "--images", "a.png"))
    peek(*images, "train.augment=null", "--images", "b.png")
    assert not np.array_equal(Image.open("a.png"), Image.open("b.png"))


@pytest.mark.long
def test_preferences_and_questions_are_shown_without_running_the_model(peek, folder):
    save_twin(folder / "twin", "llama")
    rows = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "n", "choices": ["a", "b"], "label": 1} for n in range(4)]  # fmt: skip
    (folder / "a.jsonl").write_text(jsonl(*rows))
    source = ["model.source=twin", "data.path=a.jsonl"]
    assert re.search(r"q\d⟦yes<.*q\d⟦n<\S+>⟧\n", peek("experiment=dpo", *source), re.DOTALL)
    asked = peek("experiment=multiple_choice", *source, "multiple_choice.shots=1")
    assert re.search(r"q\d b↵\s+↵\s+q0⟦ b⟧", asked)
