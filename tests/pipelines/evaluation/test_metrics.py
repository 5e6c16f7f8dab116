"""Scores of models whose every prediction is known."""

import math

import numpy as np
import pytest
from sklearn.metrics import f1_score

from plait.pipelines.context import Context, Metrics
from plait.pipelines.step import find_step
from tests.pipelines.models.twins import built, stirred
from tests.weights import overwrite

IDS = {"dtype": "int64", "shape": ["batch", "time"]}


def lookup(steps, table, inputs, nodes, **given):
    """A model whose logits for a token are its row of `table`."""
    sizes = dict(zip(("vocab_size", "d_model"), table.shape, strict=True))
    graph = {"table": {"op": "embedding.token", "in": "tokens", "config": sizes}, **nodes}
    outputs = {name: f"score.{name}" for name in ("loss", "accuracy", "predictions", "targets")}
    config = {"inputs": {"tokens": IDS, **inputs}, "graph": graph, "outputs": outputs}
    model = steps.run("model.build", config, **given)
    overwrite(model, {"table.weight": table.astype("float32")})
    return model


def test_perplexity_averages_over_tokens_not_batches(steps):
    data = steps.read("a.csv", "text\nab\ncccccccccc\n", text="text", validation_fraction=1)
    tokens = steps.encode(data, steps.train(steps.read("b.txt", "abc"), "char"))
    first, second = math.exp(-4), math.exp(-1)
    chances = np.array([[1 - first, first, 1e-30], [1, 1, 1], [1 - second, 1e-30, second]])
    score = {"op": "objective.language_model", "in": ["table", "targets"]}
    model = lookup(steps, np.log(chances), {"targets": IDS}, {"score": score})
    steps.run("bench.evaluate", {"batch_size": 1}, model=model, data=tokens)
    assert steps.metrics["validation/count"] == 10
    assert steps.metrics["validation/perplexity"] == pytest.approx(math.exp(1.3), rel=1e-6)


def test_macro_f1_is_over_the_classes_that_occur(steps):
    truth, predicted = [0, 0, 1, 1, 2], [0, 1, 1, 1, 1]
    rows = "".join(f"{'abcd'[p]},{t}\n" for p, t in zip(predicted, truth, strict=True))
    columns = {"text": "text", "label": "label", "classes": [0, 1, 2, 3]}
    data = steps.read("a.csv", "text,label\n" + rows, validation_fraction=1, **columns)
    tokens = steps.encode(data, steps.train(steps.read("b.txt", "abcd"), "char"))
    nodes = {
        "logits": {"op": "pooling.sequence", "in": "table", "config": {"mode": "first"}},
        "score": {"op": "objective.classification", "in": ["logits", "label"]},
    }
    label = {"dtype": "int64", "shape": ["batch"]}
    model = lookup(steps, np.eye(4), {"label": label}, nodes, data=data)
    steps.run("bench.evaluate", {"batch_size": 2}, model=model, data=tokens)
    scores = {name.removeprefix("validation/"): value for name, value in steps.metrics.items()}
    assert scores["f1"] == pytest.approx(4 / 9)
    assert scores["f1"] == pytest.approx(f1_score(truth, predicted, average="macro"))
    assert scores["f1_micro"] == pytest.approx(f1_score(truth, predicted, average="micro"))
    by_class = [scores[f"f1_class/{label}"] for label in range(3)]
    assert by_class == pytest.approx(f1_score(truth, predicted, average=None))


def test_attention_and_lora_dropout_are_off_in_evaluation(steps, tmp_path):
    text = steps.read("a.txt", "the quick brown fox " * 9, validation_fraction=0.5)
    tokens = steps.encode(text, steps.train(text, "byte"))
    base = built(steps, "llama", dropout=0.5)
    model = stirred(steps.run("model.lora", {"dropout": 0.5}, model=base))
    assert {origin.op for origin in model.type.graph(training=True).placement_sensitive} == {
        "attention.gqa",
        "projection.linear",
    }
    results = []
    for seed in (1, 2):
        context = Context(output=tmp_path, seed=seed, emit=results.append)
        find_step("bench.evaluate")().run(context, model, tokens)
    first, second = (event.values for event in results if isinstance(event, Metrics))
    assert first["validation/loss"] == second["validation/loss"]


def test_the_balance_loss_is_for_training_only(steps):
    text = steps.read("a.txt", "the quick brown fox " * 9, validation_fraction=0.5)
    tokens = steps.encode(text, steps.train(text, "byte"))
    found = {}
    for weight in (0, 100):
        model = built(steps, "mixtral", balance=weight)
        steps.run("bench.evaluate", {}, model=model, data=tokens)
        held_out = steps.metrics["validation/loss"]
        steps.run("train.fit", {"steps": 1, "batch_size": 2}, model=model, data=tokens)
        found[weight] = held_out, steps.metrics["train/loss"]
    assert found[0][0] == found[100][0]
    assert (
        50 < found[100][1] - found[0][1] <= 200
    )  # At most experts / active_experts, and 1 if even.
