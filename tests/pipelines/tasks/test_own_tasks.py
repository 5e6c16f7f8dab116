"""The two examples of docs/tasks.md, run as they are written, on tiny twins of real models."""

import csv
import json
import random
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import plait
from plait.errors import InputError
from plait.pipelines.data import task
from tests.launching import logged_folder, run_inline, states
from tests.pipelines.models.twins import byte_tokenizer, save_twin
from tests.pipelines.steps import rows
from tests.test_docs import blocks
from tests.weights import arrays_in

REGRESS, OWN_HEAD = (shlex.split(command)[2:] for command in blocks("tasks.md", "sh"))
QUICK = ["model.source=twin", "train.steps=6", "train.schedule.warmup=1", "optimizer.lr=1e-2"]
TEXTS = ["good good bad", "bad"]


@pytest.fixture
def reviews(folder):
    for source in blocks("tasks.md", "python"):
        assert len(source.splitlines()) <= 21
        (folder / source.splitlines()[0].removeprefix("# ")).write_text(source)
    draw = random.Random(0)
    with (folder / "reviews.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "stars", "label"])
        for row in range(90):
            words = draw.choices(["good", "bad"], k=draw.randint(1, 3))
            writer.writerow([f"{' '.join(words)} {row}", words.count("good") + 0.5, words[0]])
    return folder


def hidden_states(twin, text):
    with torch.no_grad():
        ids = torch.tensor([byte_tokenizer().encode(text).ids])
        return twin.base_model(ids).last_hidden_state[0].numpy()


def weights_of(steps):
    return arrays_in(Path(steps["train"]["path"]))


def served(mlflow, result):
    """In a process that has neither the task nor its module."""
    import mlflow.pyfunc as pyfunc

    for name in ("my_regression", "my_head"):
        sys.modules.pop(name, None)
        Path(f"{name}.py").unlink()
    for name in ("my.regress", "my.mean_pooled"):
        task._TASKS.pop(name, None)
    model = pyfunc.load_model(str(logged_folder(mlflow, result["run_id"])))
    assert not any(name.startswith("my.") for name in task.all_tasks())
    return model


def test_regression_on_a_decoder_is_trained_scored_and_served(reviews, mlflow):
    twin = save_twin(reviews / "twin", "gpt2")
    only_the_head = ["pipeline=lora", "+optimizer.groups.lora={match: layers, lr: 0}"]
    result = plait.run([*REGRESS, *QUICK, *only_the_head, "cluster=none"])
    weights = weights_of(result["steps"])

    def theirs(text):
        return float(
            (weights["head.weight"] @ hidden_states(twin, text)[-1] + weights["head.bias"])[0]
        )

    data = result["steps"]["data"]["path"]
    held_out = rows(plait.Artifact(Path(data), task.Dataset(splits={}, columns={})), "validation")
    error = np.mean([(theirs(row["text"]) - row["score"]) ** 2 for row in held_out])
    assert result["metrics"]["validation/loss"] == pytest.approx(error, rel=1e-4)
    assert error < result["metrics"]["before/validation/loss"]
    saved = json.loads(Path(result["steps"]["train"]["path"], "model.json").read_text())
    assert saved["task"] == "my.regress"

    model = served(mlflow, result)
    signature = model.metadata.signature
    assert signature.inputs.to_dict() == [{"type": "string", "required": True}]
    assert signature.outputs.to_dict() == [{"type": "double", "name": "value", "required": True}]
    assert model.predict(TEXTS)["value"].tolist() == pytest.approx([*map(theirs, TEXTS)], rel=1e-4)


def test_an_own_head_on_an_encoder_is_trained_scored_and_served(reviews, mlflow):
    twin = save_twin(reviews / "twin", "bert", transformers.AutoModelForSequenceClassification)
    only_the_head = ["pipeline=lora", "+optimizer.groups.lora={match: layers, lr: 0}"]
    result = plait.run([*OWN_HEAD, *QUICK, *only_the_head, "cluster=none"])
    weights = weights_of(result["steps"])
    assert "validation/f1" in result["metrics"] and "pooler.weight" not in weights

    found = served(mlflow, result).predict(TEXTS)
    for text, probabilities in zip(TEXTS, found["probabilities"], strict=True):
        logits = weights["head.weight"] @ hidden_states(twin, text).mean(0) + weights["head.bias"]
        expected = dict(zip(["bad", "good"], torch.tensor(logits).softmax(0).tolist(), strict=True))
        assert probabilities == pytest.approx(expected, rel=1e-4)


@pytest.mark.long
def test_an_edit_to_a_task_reruns_what_it_bears_on(reviews):
    save_twin(reviews / "twin", "distilbert", transformers.AutoModelForMaskedLM)
    first, module = run_inline(*REGRESS, *QUICK), reviews / "my_regression.py"
    source = module.read_text()

    def ran(edited):
        module.write_text(edited)
        return {n for n, state in states(run_inline(*REGRESS, *QUICK)).items() if state != "cached"}

    assert ran(f"{source}# A comment.\n") == set()
    assert "train" not in ran(source.replace('{"value": float}', '{"value": list[float]}'))
    shouting = "    def encode(self, rows, encoder):\n        return encoder.inputs([row['text'].upper() for row in rows])\n"
    assert {"tokens", "train"} <= ran(source + shouting)
    assert "train" in ran(source.replace("train.loss.mse", "train.loss.mae"))

    # Its head is kept for the same task, and replaced for another.
    module.write_text(source)
    trained = f"model.source={first.result.steps['train'].path}"
    again = run_inline(*REGRESS, *QUICK, trained)
    assert not again.records["model"].notes
    other = run_inline(
        "experiment=classify", "imports=[my_regression]", "data.path=reviews.csv", *QUICK, trained
    )
    assert other.records["train"].type.task == "classify"
    assert other.records["model"].notes[-1].endswith("newly drawn: head.weight, head.bias")


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["data.task=my.regres"], "did you mean 'my.regress'"),
        (["data.label=label"], "data.label is for another task than 'my.regress'"),
        (["+data.scor=stars"], "data.scor"),
        (["data.score=text", "data.text=label"], "it should be a number"),
        (["data.score=marks"], "no column 'marks'"),
    ],
)  # fmt: skip
def test_mistakes_are_refused_before_anything_runs(reviews, overrides, message):
    save_twin(reviews / "twin", "gpt2")
    with pytest.raises(InputError, match=message):
        run_inline(*REGRESS, *QUICK, *overrides)
