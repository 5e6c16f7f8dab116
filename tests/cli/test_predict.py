"""`plait predict` and `plait.load` give transformers' answers, in the user's own table."""

import base64
import csv
import datetime
import gzip
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

import plait
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.data.conversations import question
from plait.pipelines.data.readers.rows import BESIDE, Row
from plait.pipelines.models.templates import template
from plait.pipelines.store import store_at
from plait.pipelines.store.runs import RunResult
from tests.launching import run_inline
from tests.pipelines.models import vision
from tests.pipelines.models.twins import END, byte_tokenizer, save_twin, their_logits
from tests.pipelines.steps import Steps, jsonl

LABELS = ("=z", "a", "m")
TEXTS = ["good", "=1+1", 'a, "b"\nc', "x", "rather longer text", "-5", "good"]
ONE_UPDATE = ["model.source=twin", "train.steps=1", "train.batch_size=2", "train.schedule.warmup=0"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its folder, and transformers' probabilities for a text."""
    folder, auto = tmp_path_factory.mktemp("classifier"), transformers.AutoModelForSequenceClassification  # fmt: skip
    twin = save_twin(folder, "bert", auto, id2label=dict(enumerate(LABELS)))

    def theirs(text):
        logits = their_logits(twin, [byte_tokenizer().encode(text).ids])
        return dict(zip(LABELS, torch.tensor(logits[0]).softmax(0).tolist(), strict=True))

    return str(folder), theirs


def predicted(model, file, *options):
    assert (
        main(["predict", str(model), str(file), "--out", "out.jsonl", "--overwrite", *options]) == 0
    )
    with open("out.jsonl") as lines:
        return [json.loads(line) for line in lines]


def as_run(*overrides):
    steps = run_inline(*overrides).result.steps
    RunResult("finished", run_id := "a" * 32, steps=steps).save(store_at())
    return run_id


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.long)])
def test_each_row_comes_back_in_order_with_its_columns(backend, classifier, folder):
    model, theirs = classifier
    rows = [{"id": f"00{n}", "Text": text} for n, text in enumerate(TEXTS * 6)]
    pandas.DataFrame(rows).to_csv("in.csv", index=False, sep=";")
    found = predicted(model, "in.csv", "--batch-size", "2", "--backend", backend)
    assert [{"id": row["id"], "Text": row["Text"]} for row in found] == rows
    for row in found[:7] + found[-7:]:
        expected = theirs(row["Text"])
        assert row["probabilities"] == pytest.approx(expected, abs=1e-5)
        assert row["prediction"] == max(expected, key=expected.get)


def test_text_stays_text_in_a_csv(classifier, folder, capsys):
    (folder / "in.jsonl").write_text(jsonl({"text": "=1+1", "@n": -5}, {"text": "x", "more": [1]}))
    assert main(["predict", classifier[0], "in.jsonl", "--out", "out.csv.gz", "--outputs", "prediction"]) == 0  # fmt: skip
    header, first, second = csv.reader(gzip.open("out.csv.gz", "rt", newline=""))  # noqa: SIM115
    assert header == ["text", "'@n", "more", "prediction"]
    assert (first[:3], second[:3]) == (["'=1+1", "-5", ""], ["x", "", "[1]"])
    assert {first[3], second[3]} <= {"'=z", "a", "m"} and "apostrophe" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_typed_columns_keep_their_types(suffix, classifier, folder):
    columns = {
        "text": ["a", "b"],
        "id": pa.array([2**63 + 1, None], pa.uint64()),
        "when": [datetime.date(2020, 1, 2), None],
        "x": [float("inf"), 1.5],
        "raw": [b"\xff", b""],
        "kind": pa.array(["p", "q"]).dictionary_encode(),
    }
    pq.write_table(table := pa.table(columns), "in.parquet")
    assert main(["predict", classifier[0], "in.parquet", "--out", f"out.{suffix}"]) == 0
    found = pq.read_table("out.parquet") if suffix == "parquet" else pa.ipc.open_file("out.arrow").read_all()  # fmt: skip
    assert found.select(list(columns)).equals(table)
    first = predicted(classifier[0], "in.parquet")[0]
    assert (first["when"], first["x"], first["id"]) == ("2020-01-02", None, 2**63 + 1)


def test_json_values_of_several_types_become_text_in_parquet(classifier, folder):
    rows = [{"text": "a", "x": 1, "y": 1}, {"text": "b", "x": "one", "y": 1.5, "z": None}]
    (folder / "in.json").write_text(json.dumps(rows))
    assert main(["predict", classifier[0], "in.json", "--out", "out.parquet"]) == 0
    found = pq.read_table("out.parquet").to_pydict()
    assert (found["x"], found["y"], found["z"]) == (["1", "one"], [1, 1.5], [None, None])


@pytest.mark.parametrize(
    ("contents", "options", "said"),
    [
        ("text\nok\n" + "x" * 30, [], "in.csv:3: the text 'xxx"),
        ("review,n\nok,1", [], "has no column 'text'\n  name the model's input with --column"),
        ("text,prediction\nok,1", [], "in.csv:2: has a column 'prediction' already"),
        ("text,n,n\nok,1,2", [], "two columns are named 'n'"),
        ("text\n", [], "has no rows"),
        ("text\nok", ["--outputs", "label"], "it gives: prediction, probability, probabilities"),
        ("text\nok", ["--out", "in.csv"], "add --overwrite"),
        ("text\nok", ["--out", "out.xlsx"], "no format"),
        ("text\ncaf\xe9", [], "set --encoding"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    contents, options, said, classifier, folder, capsys
):
    (folder / "in.csv").write_text(contents, "cp1252")
    assert main(["predict", classifier[0], "in.csv", "--out", "out.csv", *options]) == 2
    assert said in capsys.readouterr().err and not [*folder.glob("*out*")]


def test_columns_can_be_named_or_numbered_and_texts_cut(classifier, folder):
    model, theirs = classifier
    (folder / "in.tsv").write_text("7\t" + "xy" * 20 + "\n")
    [row] = predicted(model, "in.tsv", "--column", "1", "--truncate", "--prefix", "new_")
    assert row["0"] == "7" and row["new_probabilities"] == pytest.approx(
        theirs("xy" * 12), abs=1e-5
    )
    assert [row["text"] for row in predicted(model, "text.txt", "--truncate")][:1] == ["the quick brown fox jumps over the lazy dog."]  # fmt: skip


def test_python_takes_texts_dicts_and_data_frames(classifier, folder):
    model, expected = plait.load(classifier[0]), classifier[1]("good")
    [row] = model.predict(["good"])
    assert row["text"] == "good" and row["probabilities"] == pytest.approx(expected, abs=1e-5)
    assert model.predict([{"a": "good"}], columns="a")[0]["prediction"] == row["prediction"]
    frame = model.predict(pandas.DataFrame({"text": ["x", "good"]}, index=[7, 3]))
    assert frame.loc[3, "prediction"] == row["prediction"] and model.predict([]) == []
    ids = torch.tensor([byte_tokenizer().encode("good").ids])
    module = model.to_torch()
    found = module(tokens=ids, mask=torch.ones_like(ids, dtype=bool)).softmax(1)[0].tolist()
    assert isinstance(module, torch.nn.Module) and found == pytest.approx(
        [*expected.values()], abs=1e-5
    )
    with pytest.raises(InputError, match=r"rows\[1\]: text is empty"):
        model.predict(["a", None])
    with pytest.raises(InputError, match="writes no text"):
        model.generate(["a"])


def test_a_language_model_continues_each_prompt(folder):
    twin, prompts = save_twin(folder / "twin", "qwen3"), ["the qu", "a", "lazy"]
    expected = []
    for ids in (byte_tokenizer().encode(prompt).ids for prompt in prompts):
        written = twin.generate(
            torch.tensor([ids]), max_new_tokens=3, do_sample=False, pad_token_id=END
        )
        expected.append(byte_tokenizer().decode(written[0, len(ids) :].tolist()))
    assert plait.load("twin").generate(prompts, max_tokens=3) == expected
    (folder / "in.jsonl").write_text(jsonl(*({"prompt": prompt} for prompt in prompts)))
    assert [
        row["prediction"] for row in predicted("twin", "in.jsonl", "--max-tokens", "3")
    ] == expected

    (folder / "same.txt").write_text("a\n" * 20)
    sampling = ["--max-tokens", "2", "--temperature", "1"]
    drawn = [[r["prediction"] for r in predicted("twin", "same.txt", *sampling, "--batch-size", n)] for n in "12"]  # fmt: skip
    assert drawn[0] == drawn[1] and drawn[0][:4] != drawn[0][16:]


def test_a_runs_model_reads_the_columns_that_it_was_trained_on(folder):
    save_twin(folder / "twin", "bert", transformers.AutoModel)
    (folder / "pairs.csv").write_text("a,b,score\nab,c,1\nx,yz,2\nq,rstu,0\n")
    data = ["data.path=pairs.csv", "data.text=[a,b]", "data.target=score"]
    run = as_run("experiment=regress", *ONE_UPDATE, *data)
    scored = run_inline("experiment=regress", "pipeline=evaluate", f"model.source={run}", *data)
    rows = predicted(run, "pairs.csv")
    error = np.mean([(row["prediction"] - float(row["score"])) ** 2 for row in rows])
    assert [error] == pytest.approx([v for k, v in scored.result.metrics.items() if k.endswith("/loss")])  # fmt: skip
    assert plait.load(run).predict([("x", "yz")])[0]["prediction"] == pytest.approx(rows[1]["prediction"], abs=1e-6)  # fmt: skip
    with pytest.raises(InputError, match="trained on pairs"):
        plait.load(run).predict(["x"])


@pytest.mark.long
def test_an_embedding_model_embeds_one_text_and_compares_two(folder):
    twin = save_twin(folder / "twin", "bert", transformers.AutoModel)
    (folder / "pairs.csv").write_text("a,b\nab,c\nx,yz\nq,rstu\n")
    with pytest.raises(InputError, match="only a body"):
        plait.load("twin").predict(["x"])
    run = as_run("experiment=embed", "pipeline=evaluate", "model.source=twin", "data.path=pairs.csv", "data.text=[a,b]")  # fmt: skip

    def theirs(text):
        return twin(torch.tensor([byte_tokenizer().encode(text).ids]))[0][0].mean(0).detach()

    for row in predicted(run, "pairs.csv", "--column", "b"):
        assert row["prediction"] == pytest.approx(theirs(row["b"]).tolist(), abs=1e-5)
    assert main(["predict", run, "pairs.csv", "--out", "out.parquet"]) == 0
    for row in pq.read_table("out.parquet").to_pylist():
        cosine = torch.cosine_similarity(theirs(row["a"]), theirs(row["b"]), 0).item()
        assert row["prediction"] == pytest.approx(cosine, abs=1e-5)


def test_a_conversation_is_answered_without_its_last_reply():
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    asked = question(Row("", {"messages": turns, f"{BESIDE}system": "Be brief."}))
    assert [turn["content"] for turn in asked.turns] == ["Be brief.", "Hi"]
    assert question(Row("", {"prompt": "Add", f"{BESIDE}input": "1, 2"})) == "Add\n1, 2"


@pytest.mark.long
def test_each_word_gets_one_tag_whatever_its_batch(folder, capsys):
    save_twin(folder / "twin", "bert", transformers.AutoModel)
    (folder / "a.conll").write_text("ab\tB-X\nc\tO\n\nd\tO\n\nefg\tO\nh\tB-X\ni\tI-X\n")
    run = as_run("experiment=tag", *ONE_UPDATE, "data.path=a.conll")
    rows = predicted(run, "a.conll")
    assert [len(row["prediction"]) for row in rows] == [2, 1, 3] and rows[1]["tags"] == ["O"]
    assert rows == predicted(run, "a.conll", "--batch-size", "1")
    (folder / "lines.txt").write_text("efg h i\n")
    assert (
        predicted(run, "lines.txt", "--format", "lines")[0]["prediction"] == rows[2]["prediction"]
    )
    assert main(["predict", run, "lines.txt", "--out", "x.csv"]) == 2
    assert "--format=lines" in capsys.readouterr().err


def test_images_come_as_a_folder_a_table_or_from_python(folder, capsys):
    twin, files = vision.save_twin(folder / "twin", "basic"), vision.photographs(folder / "in")
    expected = torch.tensor(vision.their_logits(twin, folder / "twin", files)).softmax(1).numpy()
    (folder / "in" / "list.csv").write_text("file_name,n\nchina.png,1\nflower.jpg,2\n")
    model = plait.load("twin")
    for rows in (
        predicted("twin", "in"),
        predicted("twin", "in/list.csv"),
        model.predict(files),
        model.predict([files[0].read_bytes(), Image.open(files[1])]),
    ):
        assert np.allclose([[*row["probabilities"].values()] for row in rows], expected, atol=1e-5)
    with pytest.raises(InputError, match="integers from 0 to 255"):
        model.predict([np.full((3, 20, 20), 0.5)])
    assert [row["file_name"] for row in predicted("twin", "in/*.jpg")] == ["flower.jpg"]
    (folder / "in" / "broken.png").write_text("no image")
    assert main(["predict", "twin", "in", "--out", "x.csv"]) == 2
    assert "error: broken.png: is not an image" in capsys.readouterr().err


def test_a_graph_over_numbers_needs_no_target(folder):
    spec = {
        "inputs": {"x": {"shape": ["batch", 2]}, "y": {"shape": ["batch", 1]}},
        "graph": {
            "fit": {"op": "projection.linear", "in": "x", "config": {"out_features": 1}},
            "error": {"op": "train.loss.mse", "in": ["fit", "y"], "config": {"reduction": "none"}},
            "loss": {"op": "objective.mean", "in": "error"},
        },
        "outputs": {"loss": "loss", "error": "error", "fit": "fit"},
    }
    weights = plait.weights_of(model := Steps(folder).run("model.build", spec))
    (folder / "in.csv").write_text('x\n"[1, 2]"\n')
    expected = np.asarray(weights["fit.weight"]) @ [1, 2] + np.asarray(weights["fit.bias"])
    assert predicted(model.path, "in.csv") == [
        {"x": "[1, 2]", "prediction": pytest.approx(expected)}
    ]


def test_ragged_numbers_get_their_mask(folder):
    model = plait.load(Steps(folder).run("model.build", template("hawkes")).path)
    together = model.predict([[0.5], [0.1, 0.2, 3.0]])
    assert together[0]["prediction"] == pytest.approx(model.predict([[0.5]])[0]["prediction"])


@pytest.mark.long
def test_mlflow_serves_an_image_model_its_files(project):
    import mlflow.pyfunc

    vision.save_twin(project / "twin", "vit")
    files = sorted(vision.write_classes(project / "photos").glob("*/0.png"))
    run = plait.run(["experiment=classify_images", "cluster=none", "data.path=photos", *ONE_UPDATE])
    served = mlflow.pyfunc.load_model(str(next(project.glob(".plait/mlruns/**/MLmodel")).parent))
    found = served.predict(pandas.DataFrame({"image": [file.read_bytes() for file in files]}))
    ours = [row["probability"] for row in plait.load(run["run_id"]).predict(files)]
    assert found["probability"].tolist() == pytest.approx(ours, abs=1e-6)
    assert len(served.predict(served.input_example)) == 1
    encoded = [base64.b64encode(file.read_bytes()) for file in files]
    written = served.predict(pandas.DataFrame({"image": encoded}))
    assert written["probability"].tolist() == found["probability"].tolist()
