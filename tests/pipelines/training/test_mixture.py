"""`data.mix`, from the manifest to the scores."""

import json
import random
import signal

import fsspec
import pyarrow as pa
import pytest

import plait
from plait.errors import InputError
from plait.pipelines.scheduling.comparison import Scored
from tests.cluster import kill_tree
from tests.launching import TINY, run_inline, series, states, wait_for
from tests.pipelines.checkpoints.test_checkpoints import stop_at, weights
from tests.pipelines.steps import jsonl
from tests.servers import s3_server

SMALL = [*TINY[2:], "train.eval_examples=null", "data.validation_fraction=0.1"]
PRETRAIN = ["experiment=pretrain", "tokenizer.vocab_size=280", *SMALL]


def mix(sums="3", fox="1", path="sums.jsonl"):
    return f"data.mix={{sums:{{path:'{path}',weight:{sums}}},fox:{{path:text.txt,weight:{fox}}}}}"


@pytest.fixture(autouse=True)
def sums(folder):
    rows = ({"text": f"{a}+{b}={a + b}"} for a in range(10) for b in range(30))
    (folder / "sums.jsonl").write_text(jsonl(*rows))


@pytest.mark.parametrize(
    "experiment",
    [PRETRAIN, [*PRETRAIN, "train.isolate=true"], [TINY[0], *SMALL], [*SMALL, "tokenizer=byte"]],
    ids=["pretrain", "isolated", "char_lm", "quickstart"],
)
def test_sources_are_drawn_by_weight_and_scored_apart(folder, experiment):
    trial = run_inline(*experiment, mix(), "train.tokens=640")
    metrics, totals = trial.result.metrics, series(trial, "train/tokens")
    for update, tokens in series(trial, "train/tokens/sums").items():
        assert abs(tokens - 0.75 * totals[update]) <= 8
    assert metrics["train/tokens"] == pytest.approx(640, abs=32)
    assert metrics["train/epochs/fox"] > 0 < metrics["train/epochs/sums"]
    summed = 0
    for name in ("sums", "fox"):
        curve, loss = series(trial, f"validation/{name}/loss"), metrics[f"validation/{name}/loss"]
        assert curve[max(curve)] == pytest.approx(loss, rel=1e-5)
        summed += loss * metrics[f"validation/{name}/count"]
    assert metrics["validation/loss"] == pytest.approx(summed / metrics["validation/count"])


def test_one_source_may_be_packed_while_another_is_a_plain_text(folder):
    trial = run_inline(*TINY, mix(), "+data.mix.sums.task=pretrain")
    assert trial.result.metrics["train/tokens/sums"] == 240


def test_trials_with_other_weights_and_tokenizers_are_scored_on_the_same_data(folder):
    def examples(*overrides):
        return Scored.of(run_inline(*PRETRAIN, *overrides), "validation/loss").examples

    first = examples(mix())
    assert first == examples(mix(sums="1"), "tokenizer.vocab_size=270")
    assert first != examples(mix(), "+data.mix.sums.seed=1")


def test_a_sources_score_is_the_one_that_it_gets_alone(folder):
    (folder / "held.txt").write_text("the lazy fox jumps over 12+3=15 brown dogs.\n")
    trial = run_inline(*PRETRAIN, mix(), "+data.mix.fox.validation=held.txt")
    source = f"model.source={trial.result.steps['train'].path}"
    alone = run_inline("experiment=evaluate_lm", source, "data.path=held.txt", "data.task=pretrain")
    for name in ("loss", "bits_per_byte"):
        expected = alone.result.metrics[f"validation/{name}"]
        assert trial.result.metrics[f"validation/fox/{name}"] == pytest.approx(expected, rel=1e-5)


def test_another_weight_reruns_only_training_and_another_source_only_its_own_steps(folder):
    fixed = ["experiment=pretrain", "tokenizer=byte", "++tokenizer.vocab_size=null", *SMALL]

    def rerun(*overrides):
        return {step for step, state in states(run_inline(*overrides)).items() if state != "cached"}

    run_inline(*PRETRAIN, mix())
    assert rerun(*PRETRAIN, mix(sums="2")) == {"train", "bench"}
    run_inline(*fixed, mix())
    assert not {"data.fox", "tokens.fox"} & rerun(*fixed, mix(), "+data.mix.sums.limit=200")


def test_weights_change_at_their_updates_and_a_stopped_run_keeps_to_them(folder, monkeypatch):
    overrides = [*PRETRAIN, mix("{1:3,7:0}", "{4:1}"), "checkpoint.every=1"]
    whole = run_inline(*overrides)
    tokens = list(series(whole, "train/tokens/sums").values())
    assert tokens == [32, 64, 96, 120, 144, 168, 168, 168, 168, 168]
    assert plait.plan(overrides)["model"]["length"]["seen"] == {"sums": 168, "fox": 152}
    monkeypatch.setenv("PLAIT_HOME", str(folder / "again"))
    for update in (4, 6, 9):
        stop_at(update, monkeypatch, *overrides)
    assert weights(run_inline(*overrides)) == weights(whole)


def test_what_another_source_trains_on_is_not_scored_as_validation(folder):
    draw = random.Random(0)
    (folder / "words.txt").write_text(text := "".join(draw.choices("abcdefgh ", k=6000)))
    (folder / "copy.txt").write_text(text[3000:] + text[:3000])
    texts = "data.mix={a:{path:words.txt},b:{path:copy.txt}}"
    metrics = run_inline(*TINY, texts).result.metrics
    assert "trained_on/a/loss" in metrics and "validation/loss" not in metrics

    rows = "data.mix={a:{path:sums.jsonl},b:{path:sums.jsonl,validation_fraction:0.07}}"
    trial = run_inline(*TINY, rows)
    assert trial.result.metrics["validation/a/count"] == trial.result.metrics["validation/b/count"]
    assert any(note.startswith("a: ") for note in trial.records["bench"].notes)
    with pytest.raises(InputError, match=r"validation document\(s\) of a are training documents"):
        run_inline(*PRETRAIN, rows)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (mix(sums="-1"), "data.mix.sums.weight"),
        (mix(sums="{5:1}", fox="0"), "every weight is 0 at update 1"),
        ("data.mix={a:{path:text.txt,wieght:2}}", "data.mix.a.wieght"),
        ("data.mix={a:text.txt}", "data.mix.a"),
        ("data.mix={a.b:{path:text.txt}}", "data.mix"),
        ("data.mix={a:{path:text.txt},b:{path:text.txt,validation_fraction:1}}", "weight to 0"),
        (
            "data.mix={a:{path:text.txt},b:{path:rows.csv,text:t,label:c}}",
            "a and b differ in their task",
        ),
    ],
)
def test_a_wrong_mixture_is_refused_before_any_step(folder, override, message):
    (folder / "rows.csv").write_text("t,c\none,x\ntwo,y\n")
    with pytest.raises(InputError, match=message):
        run_inline(*TINY, override)
    assert not list(folder.glob(".plait/store/artifacts/*"))


@pytest.mark.long
def test_a_corpus_on_s3_and_a_text_are_killed_and_resumed(project, mlflow, start_plait):
    with s3_server():
        corpus = pa.compress((project / "sums.jsonl").read_bytes(), "zstd", asbytes=True)
        fsspec.filesystem("s3").pipe_file("plait/sums.jsonl.zst", corpus)
        overrides = [*PRETRAIN, mix(path="s3://plait/sums.jsonl.zst"), "train.tokens=9600"]
        overrides += ["train.eval_every=100", "checkpoint.every=20", "tracking.log_model=false"]
        process = start_plait("run", *overrides, "cluster=none")
        wait_for(lambda: list(project.glob(".plait/store/checkpoints/*/update-*")))
        kill_tree(process.pid)
        assert process.wait() == -signal.SIGKILL
        result = plait.run([*overrides, "cluster=none"])
        whole = run_inline(*overrides, "store=whole")
    trained = project / result["steps"]["train"]["path"]
    notes = json.loads((trained / "artifact.json").read_text())["notes"]
    assert any(note.startswith("going on from update") for note in notes)
    assert (trained / "model.safetensors").read_bytes() == weights(whole)
    assert [result["metrics"][f"train/tokens/{name}"] for name in ("sums", "fox")] == [7200, 2400]
    for name in ("sums", "fox"):
        curve = mlflow.get_metric_history(result["run_id"], f"validation/{name}/loss")
        assert {point.step for point in curve} >= {100, 200, 300}
