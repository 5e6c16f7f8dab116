"""Pairs, several labels, numbers and tags, from training to prediction, beside transformers."""

import random

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
import torch
import transformers
from seqeval.metrics import f1_score as entity_f1

import plait
from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.data.batches import open_split
from plait.pipelines.inference.prediction import Predictor
from plait.pipelines.metrics.evidence import interval_of
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.reports.product import Product
from tests.launching import logged_folder, run_inline, series
from tests.pipelines.evaluation.test_benchmark import attachment, rows_of
from tests.pipelines.models.twins import backend_named, save_twin, with_word_pieces
from tests.pipelines.steps import jsonl
from tests.pipelines.tasks.recipes import PLAIN, artifact, exported, their_inputs, their_losses

CLASSIFIER = transformers.AutoModelForSequenceClassification
TAGGER = transformers.AutoModelForTokenClassification
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TAGS = {"ab": "B-X", "c": "I-X", "<de": "B-Y", "f": "O", "gh": "O"}
PAIR = "data.text=[a,b]"


def write_rows(path, count, seed):
    draw, rows = random.Random(seed), []
    for _ in range(count):
        words = draw.choices(list(TAGS), k=draw.randint(3, 6))
        texts = {"a": " ".join(words[:2]), "b": " ".join(words[2:]), "text": " ".join(words)}
        answers = {"label": words[0] == "f", "topics": sorted(set(words[2:]))}
        tags = [TAGS[word] for word in words]
        rows.append({**texts, **answers, "words": words, "tags": tags, "target": len(words) / 2})
    path.write_text(jsonl(*rows))


def predicted(trial, rows):
    model = artifact(trial, "train")
    predictor = Predictor(model.path, backend_named("cpu"), Product.of(trial).usage())
    return predictor({role: [row[role] for row in rows] for role in predictor.task.given})


@pytest.mark.parametrize(
    "overrides",
    [
        ["experiment=classify", PAIR],
        ["experiment=classify", "data.labels=topics"],
        ["experiment=regress", PAIR],
        ["experiment=tag"],
    ],
    ids=" ".join,
)
def test_a_task_trains_scores_and_predicts_as_transformers_does(folder, overrides):
    save_twin(folder / "twin", "bert", transformers.AutoModel, pad_token_id=0)
    tokenizer = with_word_pieces(folder / "twin")
    write_rows(folder / "a.jsonl", 40, 0)
    write_rows(folder / "b.jsonl", 30, 1)
    data = ["data.path=a.jsonl", "data.validation=b.jsonl", "train.steps=4", "train.batch_size=6"]
    trial = run_inline(*overrides, "model.source=twin", *data, *PLAIN)
    auto = TAGGER if "experiment=tag" in overrides else CLASSIFIER
    assert series(trial, "train/loss") == pytest.approx(their_losses(trial, auto, "twin"), rel=1e-4)

    rows = open_split(artifact(trial, "tokens"), "validation").raw(range(30))
    twin, told = exported(trial, "train", auto), predicted(trial, rows)
    inputs, names = their_inputs(tokenizer, rows, twin.config), twin.config.id2label
    with torch.no_grad():
        loss, logits = twin(**inputs)[:2]
    expected, true = {"loss": loss.item()}, inputs["labels"].numpy()
    if "tags" in told:
        ids = zip(logits.argmax(-1).numpy(), true, strict=True)
        assert told["tags"] == [[names[n] for n in row[own != -100]] for row, own in ids]
        expected["f1"] = entity_f1([row["tags"] for row in rows], told["tags"])
    elif "value" in told:
        assert told["value"] == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
        expected["rmse"] = sklearn.metrics.root_mean_squared_error(true, told["value"])
        expected["pearson"] = scipy.stats.pearsonr(true, told["value"]).statistic
    elif "labels" in told:
        assert told["labels"] == [[names[n] for n in np.flatnonzero(row > 0)] for row in logits]
        expected["f1"] = sklearn.metrics.f1_score(true, logits > 0, average="macro")
        expected["accuracy"] = sklearn.metrics.accuracy_score(true, logits > 0)
    else:
        assert list(told["probability"]) == pytest.approx(
            logits.softmax(1).amax(1).tolist(), abs=1e-5
        )
        expected["f1"] = sklearn.metrics.f1_score(true, logits.argmax(1), average="macro")
    metrics = trial.result.metrics
    assert {n: metrics[f"validation/{n}"] for n in expected} == pytest.approx(expected, rel=1e-4)
    assert interval_of(f"validation/{list(expected)[1]}", metrics)

    page = attachment(trial, "classifier.html" if "label" in told else "worst.html").read_text()
    losses = [float(cells[1]) for cells in rows_of(page, "mistakes")]
    assert losses and losses == sorted(losses, reverse=True)
    assert "<th>predicted</th>" in page and "<de" not in page

    scoring = ["pipeline=evaluate", "data.path=b.jsonl", "model.source=train-exported"]
    again = run_inline(*overrides, *scoring).result
    assert list(again.steps) == ["data", "model", "tokens", "bench"]
    assert again.metrics["validation/loss"] == pytest.approx(metrics["validation/loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("experiment", "auto", "cause"),
    [("tag", transformers.AutoModel, "it has none"), ("regress", CLASSIFIER, "is for 'classify'")],
)
def test_a_head_is_never_drawn_only_to_be_scored(folder, experiment, auto, cause):
    save_twin(folder / "twin", "bert", auto)
    write_rows(folder / "a.jsonl", 4, 0)
    scoring = ["pipeline=evaluate", "model.source=twin", "data.path=a.jsonl"]
    with pytest.raises(InputError, match=cause):
        compile_plan(App().compose([f"experiment={experiment}", *scoring]))


def test_evaluate_scores_all_of_the_data_unless_told_which(folder):
    def fraction(*overrides):
        values = App().compose(["experiment=lora", "pipeline=evaluate", *overrides]).values
        return values["data"]["validation_fraction"]

    told = [fraction(), fraction("data.validation_fraction=0.2"), fraction("data.validation=b")]
    assert told == [1, 0.2, 0.01]


def test_evaluate_reads_images_as_their_experiment_does(folder):
    trained = run_inline("experiment=digits", "data.limit=60", "train.steps=1").result
    source = f"model.source={trained.steps['train'].path}"
    scoring = ["experiment=digits", "pipeline=evaluate", "data.limit=60"]
    metrics = run_inline(*scoring, source, "data.validation_fraction=0.2").result.metrics
    assert metrics["validation/loss"] == trained.metrics["validation/loss"]
    with pytest.raises(InputError, match="is the model to score"):
        run_inline(*scoring)


@pytest.mark.long
@pytest.mark.parametrize(
    ("overrides", "served", "rows"),
    [
        (["experiment=regress", PAIR], [{"text": "ab", "text_pair": "c f"}], [{"a": "ab", "b": "c f"}]),
        (["experiment=classify", "data.labels=topics"], ["ab c"], ["ab c"]),
        (["experiment=tag"], [{"words": ["ab", "c"]}, {"words": ["f"]}], ["ab c", "f"]),
        (["experiment=embed", PAIR], ["ab", "c f gh"], ["ab", "c f gh"]),
    ],
)  # fmt: skip
def test_mlflow_serves_what_plait_predicts(folder, mlflow, overrides, served, rows):
    import mlflow.pyfunc as pyfunc
    from mlflow.models import convert_input_example_to_serving_input, validate_serving_input

    save_twin(folder / "twin", "bert", transformers.AutoModel, pad_token_id=0)
    with_word_pieces(folder / "twin")
    write_rows(folder / "a.jsonl", 40, 0)
    data = ["model.source=twin", "data.path=a.jsonl", "train.steps=2", "cluster=none"]
    run_id = plait.run([*overrides, *data])["run_id"]
    model = pyfunc.load_model(uri := str(logged_folder(mlflow, run_id)))
    expected = [row["prediction"] for row in plait.load(run_id).predict(rows)]
    assert model.predict(served).iloc[:, 0].tolist() == expected
    request = convert_input_example_to_serving_input(served)
    assert validate_serving_input(uri, request).iloc[:, 0].tolist() == expected


@pytest.mark.long
@pytest.mark.parametrize("experiment", ["tag", "regress"])
def test_twenty_updates_of_a_real_model_are_transformers(folder, real_data, on_hub, experiment):
    data = {
        "tag": [f"data.path={real_data}/wnut17-dev.conll"],
        "regress": [f"data.path={real_data}/stsb-train.csv", "data.text=[0,1]", "data.target=2"],
    }
    short = ["data.limit=400", "train.steps=20", "train.batch_size=8", *PLAIN]
    source = f"model.source={on_hub(MINILM)}"
    trial = run_inline(f"experiment={experiment}", source, *data[experiment], *short)
    expected = their_losses(trial, TAGGER if experiment == "tag" else CLASSIFIER, MINILM)
    assert series(trial, "train/loss") == pytest.approx(expected, rel=1e-5)
