"""Benchmarks on a user's own file, held to plain passes of transformers' model."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from plait.errors import InputError
from plait.pipelines.context import Metrics
from plait.pipelines.evaluation.exact_match import ExactMatch
from plait.pipelines.metrics.evidence import Evidence
from plait.pipelines.tokenization.codec import Codec
from tests.pipelines.models.twins import PROBE, byte_tokenizer, save_twin, their_logits
from tests.pipelines.steps import Steps, jsonl
from tests.pipelines.tokenization.chats import CHATML, chat_tokenizer

CODEC = Codec(byte_tokenizer(), {})
WORDS = ["a", "bb", "cab", "dddd", "<b>x", "é"]
QUESTIONS = [
    {"prompt": f"q{n}", "choices": [WORDS[(n + k) % 6] for k in range(2 + n % 3)], "label": n % 2}
    for n in range(12)
]
TRAINED_ON = [{"prompt": f"x{n}", "response": str(n)} for n in range(4)]
ADAMW = {"op": "train.optimizer.adamw", "lr": 0.01}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    steps = Steps(tmp_path_factory.mktemp("twins"))
    theirs = save_twin(steps.folder / "twin", "gpt2", n_positions=64)
    return steps.run("model.build", {"source": str(steps.folder / "twin")}), theirs


def log_p(theirs, context, continuation, codec=CODEC):
    [ids], [start] = codec.encode([context + continuation]), codec.encode([context])
    logits = torch.tensor(their_logits(theirs, [ids[:-1][-theirs.config.n_positions :]]))[0]
    wanted = ids[len(start) :]
    return float(logits[-len(wanted) :].log_softmax(-1)[range(len(wanted)), wanted].sum())


def table(steps, rows, task="instruct", **config):
    return steps.read("a.jsonl", jsonl(*rows), **{"task": task, "validation_fraction": 1, **config})


def answers(result):
    lines = (result.path / "attachments" / "answers.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_multiple_choice_takes_the_likeliest_and_the_likeliest_per_character(steps, twins):
    (model, theirs), data = twins, table(steps, QUESTIONS, "multiple_choice")
    result = steps.run(
        "bench.multiple_choice", {"template": r"{prompt}\n{A}:"}, model=model, data=data
    )
    right = []
    for row, found in zip(QUESTIONS, answers(result), strict=True):
        scores = np.array(
            [log_p(theirs, row["prompt"] + "\n{A}:", f" {c}") for c in row["choices"]]
        )
        assert_allclose(found["log_likelihoods"], scores, atol=2e-4)
        by_character = scores / [len(choice) for choice in row["choices"]]
        right.append([scores.argmax() == row["label"], by_character.argmax() == row["label"]])
    accuracy, normalised = np.mean(right, 0)
    assert accuracy == steps.metrics["validation/accuracy"]
    assert normalised == steps.metrics["validation/accuracy_norm"] != accuracy
    assert steps.metrics["validation/interval/accuracy_low"] < accuracy
    page = (result.path / "attachments" / "mistakes.html").read_text()
    assert page.count("<tr>\n") == round(12 * (1 - accuracy))
    assert "&lt;b&gt;x" in page and "<b>x" not in page

    other = steps.run("bench.multiple_choice", {"shots": 1}, model=model, data=data)
    a, b = (Evidence.open(r.path / "attachments" / "examples.safetensors") for r in (result, other))
    assert a.examples == b.examples
    assert a.gaps_to(b)["accuracy"].size == pytest.approx(
        steps.metrics["validation/accuracy"] - accuracy
    )


def test_examples_come_from_the_train_split_or_else_from_other_rows(steps, twins):
    model, theirs = twins
    rows = [{"prompt": "up", "response": "a"}, {"prompt": "in", "response": "bb"}]
    own = steps.run("bench.cloze", {"shots": 1}, model=model, data=table(steps, rows))
    expected = [log_p(theirs, "in bb\n\nup", " a"), log_p(theirs, "up a\n\nin", " bb")]
    assert_allclose([row["log_likelihood"] for row in answers(own)], expected, atol=2e-4)
    assert_allclose(steps.metrics["validation/perplexity"], math.exp(-np.mean(expected)), **PROBE)

    scored = steps.file("b.jsonl", jsonl(*rows))
    data = table(
        steps, [{"prompt": "on", "response": "c"}], validation=scored, validation_fraction=0
    )
    [first, _] = answers(steps.run("bench.cloze", {"shots": 1}, model=model, data=data))
    assert_allclose(first["log_likelihood"], log_p(theirs, "on c\n\nup", " a"), atol=2e-4)
    with pytest.raises(InputError, match="shots is 2, but the data has 1 other prompts"):
        steps.run("bench.cloze", {"shots": 2}, model=model, data=data)


def test_in_a_conversation_examples_are_earlier_turns(steps):
    theirs = save_twin(folder := steps.folder / "twin", "gpt2", vocab_size=261, n_positions=99)
    chat_tokenizer(folder, chat_template=CHATML)
    model = steps.run("model.build", {"source": str(folder)})
    data = table(steps, [{"prompt": "up", "response": "a"}, {"prompt": "in", "response": "bb"}])
    [first, _] = answers(
        steps.run("bench.cloze", {"shots": 1, "chat": True}, model=model, data=data)
    )
    turns = ("user\nin", "assistant\nbb", "user\nup")
    asked = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant"
    expected = log_p(theirs, asked, "\na", Codec.open(model.path))
    assert_allclose(first["log_likelihood"], expected, atol=2e-4)


def test_a_row_that_is_too_long_is_cut_only_if_asked(steps, twins):
    (model, theirs), prompt = twins, "0123456789" * 7
    data = table(
        steps, [{"prompt": "a ", "response": "b"}, {"prompt": prompt + " ", "response": "b"}]
    )
    for op in ("bench.cloze", "bench.exact_match"):
        with pytest.raises(
            InputError, match=r"1 of 2 rows are too long.* takes 64 tokens; row 1 has 71"
        ):
            steps.run(op, {}, model=model, data=data)
    [_, cut] = answers(steps.run("bench.cloze", {"truncate": True}, model=model, data=data))
    assert_allclose(cut["log_likelihood"], log_p(theirs, prompt, " b"), atol=2e-4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"choices": ["a", "b"], "label": 2},
            "the label is 2, but the choices are numbered 0 to 1",
        ),
        ({"choices": ["a", " "], "label": 0}, "none may be empty"),
        ({"choices": ["a"], "label": 0}, "two or more choices"),
    ],
)
def test_a_question_that_makes_no_sense_is_refused_with_its_line(steps, row, message):
    with pytest.raises(InputError, match=f"a.jsonl:2.*{message}"):
        table(steps, [QUESTIONS[0], {"prompt": "q", **row}], "multiple_choice")


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({"pattern": r"#### (-?[\d,]+)", "ignore": ","}, "so 3 #### 1,200 #### 7", "1200"),
        ({"pattern": r"\d+", "match": "last"}, "1 and 23", "23"),
        ({"pattern": r"(yes)|(no)", "ignore_case": True}, "oh no", "no"),
        ({"ignore_case": True}, " Paris\n", "paris"),
    ],
)
def test_a_pattern_finds_the_answer(settings, text, expected):
    step = ExactMatch(**settings)
    assert step._plain(step._answer_in(text)) == expected


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, twins):
    steps = Steps(tmp_path_factory.mktemp("tuned"))
    tokens = steps.encode(table(steps, TRAINED_ON, validation_fraction=0), twins[0])
    config = {"steps": 4, "batch_size": 2, "eval_every": 0, "optimizer": ADAMW}
    config["checkpoint"] = {"milestones": [2]}
    return steps.run("train.fit", config, checkpoints=True, model=twins[0], data=tokens)


def test_exact_match_compares_what_the_model_writes(steps, twins):
    (model, theirs), rows = twins, []
    for number, prompt in enumerate(["up", "a longer one", "cab", "é"]):
        [ids] = CODEC.encode([prompt])
        written = theirs.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :]
        rows.append(
            {"prompt": prompt, "response": CODEC.decode(written.tolist()) + "?" * (number == 2)}
        )
    config, data = {"max_tokens": 5, "stop": []}, table(steps, rows)
    result = steps.run("bench.exact_match", config, model=model, data=data)
    assert [row["right"] for row in answers(result)] == [True, True, False, True]
    assert steps.metrics["validation/exact_match"] == 3 / 4
    assert "4 of 4 replies ran out of tokens" in steps.notes
    steps.run("bench.exact_match", {**config, "pattern": "(?s)^.{3}"}, model=model, data=data)
    assert steps.metrics["validation/exact_match"] == 1


@pytest.mark.parametrize(
    ("settings", "response", "stops"),
    [({}, "a", ("\n", "\n\n")), ({}, "a\nb\n", ("\n\n",)), ({"pattern": "."}, "a", ("\n\n",)), ({"stop": r"\nQ"}, "a", ("\nQ",))],
)  # fmt: skip
def test_a_reply_stops_where_no_response_goes_on(settings, response, stops):
    exam = SimpleNamespace(
        prompter=SimpleNamespace(chat=None), rows=[{"response": response}], separator=" "
    )
    assert ExactMatch(**settings)._stops(exam) == stops


def test_rows_that_were_trained_on_are_not_scored_as_validation(steps, tuned):
    steps.run("bench.cloze", {}, model=tuned, data=table(steps, TRAINED_ON))
    assert {name.split("/")[0] for name in steps.metrics} == {"trained_on"}
    new = [{"prompt": prompt, "response": "a"} for prompt in ("y", "z")]
    steps.run("bench.cloze", {}, model=tuned, data=table(steps, [TRAINED_ON[0], *new]))
    assert steps.metrics["validation/count"] == 2


@pytest.mark.parametrize(
    ("op", "name"), [("bench.cloze", "perplexity"), ("bench.evaluate", "loss")]
)
def test_each_milestone_is_a_point_of_a_curve(steps, tuned, op, name):
    data = table(steps, [{"prompt": f"y{n}", "response": " is"} for n in range(3)])
    data = steps.encode(data, tuned) if op == "bench.evaluate" else data
    early = steps.run(
        "model.build", {"source": str(tuned.path / "checkpoints" / "update-000000002")}
    )
    steps.run(op, {}, model=early, data=data)
    at_two, steps.events = steps.metrics[f"validation/{name}"], []
    steps.run(op, {"milestones": [2, 4]}, model=tuned, data=data)
    points = [e for e in steps.events if isinstance(e, Metrics) and e.step is not None]
    curve = [(point.step, point.values[f"milestones/{name}"]) for point in points]
    assert curve == [(2, at_two), (4, steps.metrics[f"validation/{name}"])]
    with pytest.raises(InputError, match="not trained here, and does not come from a run"):
        steps.run(op, {"milestones": [2]}, model=early, data=data)
