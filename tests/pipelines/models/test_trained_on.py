"""A score on data that went into a model's training is never called a validation score."""

import random
from pathlib import Path

import numpy as np
import pytest

from plait.errors import InputError
from plait.pipelines.data import fingerprints
from plait.pipelines.data.storage import read_rows, rows_file
from plait.pipelines.models import trained_on
from plait.pipelines.models.folder import TRAINED_ON_FILE, open_model
from plait.pipelines.models.trained_on import TrainedOn
from tests.launching import TINY, run_inline
from tests.pipelines.steps import Steps, jsonl

SMALL = ["experiment=char_lm", "tokenizer=byte", "model.layers=1", "model.width=16"]
SHORT = ["train.steps=2", "train.schedule.warmup=0", "train.eval_every=1", "train.batch_size=4"]
PROSE = "".join(random.Random(0).choices("abcdefgh \n", k=20_000))


def write_rows(name, numbers):
    Path(name).write_text(jsonl(*({"text": f"secret {n}"} for n in numbers)))
    return [f"data.path={name}", "data.text=text"]


def model_of(trial):
    return f"model.source={trial.result.steps['train'].path}"


def scored_as(trial):
    return [name.removesuffix("/count") for name in trial.result.metrics if name.endswith("/count")]


def evaluate(trial, *data):
    return run_inline("experiment=evaluate_lm", model_of(trial), "bench.context=16", *data)


def test_a_model_knows_its_rows_in_any_file_and_through_further_training(folder):
    first = run_inline(*SMALL, *SHORT, *write_rows("a.jsonl", range(100)))
    assert scored_as(first) == ["validation"]
    files = Path(first.result.steps["train"].path).rglob("*.*")
    assert not any(b"secret" in file.read_bytes() for file in files)
    assert scored_as(evaluate(first, "data.path=a.jsonl", "data.text=text")) == ["trained_on"]
    again = evaluate(first, "data.path=a.jsonl", "data.text=text", "data.validation_fraction=0.1")
    assert again.result.metrics["validation/count"] == first.result.metrics["validation/count"]

    trained = read_rows(rows_file(Path(first.result.steps["data"].path), "train"))
    seen = [row["text"].split()[1] for row in trained][:3]
    mixed = evaluate(first, *write_rows("mixed.jsonl", [*range(200, 210), *seen]))
    new = evaluate(first, *write_rows("new.jsonl", range(200, 210)))
    assert "3 of the 13 validation rows" in mixed.records["bench"].notes[0]
    for name in ("validation/loss", "validation/count", "validation/bits_per_byte"):
        assert mixed.result.metrics[name] == new.result.metrics[name]

    tuning = ["experiment=lora", model_of(first), "train.context=16", *SHORT]
    tuning += ["data.validation_fraction=0.2"]
    reseeded = run_inline(*tuning, "data.path=a.jsonl", "data.text=text", "data.seed=1")
    assert sorted(scored_as(reseeded)) == ["before/trained_on", "trained_on"]
    curves = {name for _, values in reseeded.records["train"].series for name in values}
    assert "trained_on/loss" in curves and not any("validation" in name for name in curves)
    second = run_inline(*tuning, *write_rows("b.jsonl", range(100, 200)))
    assert sorted(scored_as(second)) == ["before/validation", "validation"]
    for name in ("a.jsonl", "b.jsonl"):
        assert scored_as(evaluate(second, f"data.path={name}", "data.text=text")) == ["trained_on"]


def test_a_resumed_run_adds_to_what_its_checkpoint_was_trained_on(folder):
    first = run_inline(*SMALL, *SHORT, *write_rows("a.jsonl", range(50)))
    resume = [f"checkpoint.resume={first.result.steps['train'].path}", "train.steps=3"]
    second = run_inline(*SMALL, *SHORT, *resume, *write_rows("b.jsonl", range(50, 100)))
    rows = sum(trial.records["data"].type.splits["train"] for trial in (first, second))
    for inside in (".", "best"):
        assert len(TrainedOn.open(Path(second.result.steps["train"].path, inside)).inputs) == rows


def test_weights_that_are_grafted_or_loaded_bring_their_training_along(folder):
    trial, steps = run_inline(*TINY, "train.steps=2"), Steps(folder)
    blank, trained = (open_model(Path(trial.result.steps[n].path)) for n in ("model", "train"))
    grafted = steps.run("model.graft", {"at": "**"}, model=blank, donor=trained)
    loaded = steps.run("model.load", {"source": str(trained.path)}, model=blank)
    known = [set(TrainedOn.open(model.path).passages) for model in (trained, grafted, loaded)]
    assert known[0] == known[1] == known[2] != set(TrainedOn.open(blank.path).passages)


def test_a_model_knows_its_text(folder):
    trial = run_inline(*TINY, "train.steps=2")
    assert scored_as(trial) == ["validation"]
    assert (Path(trial.result.steps["train"].path) / TRAINED_ON_FILE).exists()
    scored = run_inline("experiment=evaluate_lm", model_of(trial), "data.path=text.txt")
    assert scored_as(scored) == ["trained_on"]


@pytest.mark.parametrize("kept", [1 << 17, 64])
@pytest.mark.parametrize(
    ("start", "stop", "share"), [(333, 9000, 1), (5000, 15_000, 0.5), (10_000, None, 0)]
)
def test_the_share_of_a_text_that_was_trained_on(tmp_path, monkeypatch, kept, start, stop, share):
    monkeypatch.setattr(trained_on, "_PASSAGES_KEPT", kept)
    monkeypatch.setattr(fingerprints, "_BLOCK_TOKENS", 3000)
    steps = Steps(tmp_path)
    data = steps.read("a.txt", PROSE[:10_000], validation=steps.file("b.txt", PROSE[start:stop]))
    tokens = steps.encode(data, steps.train(data, "byte"))
    found = TrainedOn.of(tokens).share_of_text(tokens, "validation")
    assert found == (pytest.approx(share, abs=0.15) if share == 0.5 else share)


@pytest.mark.parametrize(("copies", "share"), [(2, 1), (10, 0)])
def test_a_copy_in_a_texts_own_end_counts_and_a_refrain_does_not(tmp_path, copies, share):
    steps = Steps(tmp_path)
    data = steps.read("a.txt", PROSE[:4000] * copies, validation_fraction=0.1)
    tokens = steps.encode(data, steps.train(data, "byte"))
    assert TrainedOn.of(tokens).share_of_text(tokens, "validation") == share


def test_the_default_text_holds_out_new_text(tmp_path):
    steps = Steps(tmp_path)
    data = steps.load("builtin:python-docs", validation_fraction=0.1)
    tokens = steps.encode(data, steps.train(data, "byte"))
    assert TrainedOn.of(tokens).share_of_text(tokens, "validation") < 0.01


def test_the_chosen_passages_are_the_least_of_each_window(monkeypatch):
    tokens = np.random.default_rng(0).integers(3, size=500)
    one_by_one = [next(fingerprints.passages(tokens[n : n + 8], 8))[0] for n in range(493)]
    assert len(set(one_by_one)) == len({tuple(tokens[n : n + 8]) for n in range(493)})
    monkeypatch.setattr(fingerprints, "_BLOCK_TOKENS", 50)
    chosen = np.concatenate([*fingerprints.chosen_passages(tokens, 8)])
    assert set(chosen) == {min(one_by_one[n : n + 8]) for n in range(486)}


def test_one_class_is_not_trained_on(folder):
    Path("a.csv").write_text("text,label\n" + "".join(f"row {n},x\n" for n in range(20)))
    data = ["data.path=a.csv", "data.text=text", "data.label=label", "data.classes=[x,y]"]
    with pytest.raises(InputError, match="every training row has the label 'x'"):
        run_inline(*SMALL, *SHORT, *data)


@pytest.mark.parametrize(
    ("start", "step", "spoilt"),
    [(1_700_000_000, 1, True), (1.7e9, 0.25, True), (1e5, 1e-3, True), (0, 1 / 3, False)],
)
def test_numbers_that_a_models_input_would_spoil_need_fp64(tmp_path, start, step, spoilt):
    steps, times = Steps(tmp_path), [start + n * step for n in range(1, 9)]
    data = steps.read("a.jsonl", jsonl(*({"t": t} for t in times)), validation_fraction=1)
    spec = {
        "inputs": {"t": {"shape": ["batch"]}},
        "graph": {
            "since": {"op": "math.sub", "in": ["t", float(start)]},
            "one": {"op": "math.div", "in": ["since", "since"]},
        },
        "outputs": {"loss": {"sum": "since", "count": "one"}},
    }
    model = steps.run("model.build", spec)
    if spoilt:
        with pytest.raises(InputError, match=r"(?s)would become.*fp64"):
            steps.run("bench.evaluate", {}, model=model, data=data)
    steps.run("bench.evaluate", {"precision": "fp64" if spoilt else "fp32"}, model=model, data=data)
    assert steps.metrics["validation/loss"] == pytest.approx(4.5 * step)
