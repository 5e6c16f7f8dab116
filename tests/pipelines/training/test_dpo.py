"""Preference files, the reference's scores, and DPO's loss, against PyTorch and TRL."""

import csv
import io
import json
import math

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from plait.backends.interface import Gradient
from plait.cli import main
from plait.errors import InputError
from plait.ops.types import IGNORED
from plait.pipelines.context import Metrics
from plait.pipelines.data.batches import open_split
from plait.pipelines.tokenization.codec import Codec
from tests.pipelines.models.twins import PROBE, backend_named, save_twin, stirred
from tests.pipelines.steps import Steps, jsonl, rows
from tests.pipelines.tokenization.chats import CHATML, chat_tokenizer, say
from tests.weights import read_weights

PAIRS = [
    {"prompt": "sky?", "chosen": " blue", "rejected": " a pale green"},
    {"prompt": "2 + 2 =", "chosen": " 4, of course", "rejected": " 5"},
    {"prompt": "hi", "chosen": " hello", "rejected": " help"},
]
ASKED, YES, NO = [say("user", "sky?")], [say("assistant", "blue")], [say("assistant", "red")]
IDS = {"vocab_size": 261, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}


def imported(steps, name="gpt2", folder="twin"):
    size = {"n_positions" if name == "gpt2" else "max_position_embeddings": 128}
    theirs = save_twin(steps.folder / folder, name, **IDS, **size)
    chat_tokenizer(steps.folder / folder, chat_template=CHATML)
    return steps.run("model.build", {"source": str(steps.folder / folder)}), theirs


def scored(steps, model, pairs=PAIRS, **config):
    tokens = steps.encode(steps.read("a.jsonl", jsonl(*pairs), task="dpo", **config), model)
    return steps.run("dpo.reference", {}, model=model, data=tokens)


def their_log_p(theirs, batch):
    """[pairs, 2]."""
    tokens, targets = (
        torch.tensor(batch[name]).mT.flatten(0, 1) for name in ("pair_tokens", "pair_targets")
    )
    losses = torch.nn.functional.cross_entropy(theirs(tokens).logits.mT, targets, reduction="none")
    return -losses.sum(1).view(-1, 2)


def with_gradient(model, batch, wrt, backend="cpu"):
    """The outputs' sums, and the gradient of the mean loss."""
    graph, backend = model.type.graph(training=True), backend_named(backend)
    arrays = backend.feed(graph, read_weights(model) | batch)
    result = backend.compile(graph, Gradient("loss.sum", (wrt,)))(arrays, 0)
    sums = {name: backend.fetch(array) for name, array in result.outputs.items()}
    return sums, backend.fetch(result.gradients[wrt]) / len(batch["reference"])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("gpt2", "cpu"),
        ("mixtral", "cpu"),
        ("gpt2", "metal"),
        pytest.param("gpt2", "xla", marks=pytest.mark.long),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_the_paper(steps, name, backend):
    model, theirs = imported(steps, name)  # GPT-2's has dropout.
    batch = open_split(scored(steps, model), "train").batch(range(3))
    log_p = their_log_p(theirs, batch)
    assert_allclose(batch["reference"], log_p.detach(), **PROBE)
    batch["reference"] += np.array([[3, -2], [-4, 9], [0, -1]], np.float32)
    rewards = 0.3 * (log_p - torch.tensor(batch["reference"]))
    margins = rewards[:, 0] - rewards[:, 1]
    losses = -torch.nn.functional.logsigmoid(margins)
    losses.mean().backward()

    policy = steps.run("model.dpo", {"beta": 0.3}, model=model)
    sums, gradient = with_gradient(policy, batch, "embed.weight", backend)
    assert_allclose(sums["loss.sum"], losses.detach(), **PROBE)
    assert_allclose(sums["reward_margin.sum"], [-1.5, 3.9, -0.3], **PROBE)
    assert sums["preference_accuracy.sum"].tolist() == [0, 1, 0]
    assert_allclose(gradient, theirs.get_input_embeddings().weight.grad, **PROBE)


@pytest.mark.long
def test_the_tokens_the_loss_and_its_gradient_are_those_of_trl(steps):
    import datasets
    import trl

    reference, frozen = imported(steps)
    model = stirred(
        steps.run("model.dpo", {}, model=steps.run("model.lora", {}, model=reference)), "lora_b"
    )
    out = steps.folder / "out"
    assert main(["export", str(model.path), "--out", str(out)]) == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    settings = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": "none",
    }
    trainer = trl.DPOTrainer(
        theirs,
        frozen,
        trl.DPOConfig(str(steps.folder / "trl"), **settings),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(out),
    )
    loss = trainer.compute_loss(theirs.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    batch = open_split(scored(steps, reference), "train").batch(range(3))
    sums, gradient = with_gradient(model, batch, "embed.weight")
    assert abs(loss.item() - math.log(2)) > 0.005
    assert_allclose(sums["loss.sum"].mean(), loss.item(), **PROBE)
    assert_allclose(gradient, theirs.get_input_embeddings().weight.grad, **PROBE)


@pytest.mark.parametrize("lora", [False, True])
def test_training_starts_at_ln_2_and_leaves_a_language_model(steps, lora, capsys):
    base, _ = imported(steps)
    held_out = steps.file(
        "b.jsonl", jsonl(*({**pair, "prompt": "a " + pair["prompt"]} for pair in PAIRS))
    )
    data, model = scored(steps, base, validation=held_out), steps.run("model.dpo", {}, model=base)
    model = steps.run("model.lora", {"dropout": 0.5}, model=model) if lora else model
    config = {"steps": 8, "batch_size": 3, "micro_batch_size": 2, "eval_every": 8}
    config["optimizer"] = {"op": "train.optimizer.adamw", "lr": 0.02}
    trained = steps.run("train.fit", config, model=model, data=data)
    [first] = (e.values for e in steps.events if isinstance(e, Metrics) and e.step == 1)
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert steps.metrics["validation/reward_margin"] > 0
    steps.events = []
    steps.run("bench.evaluate", {}, model=trained, data=data)
    assert steps.metrics["validation/preference_accuracy"] == 1

    text = steps.encode(steps.read("a.txt", "some other text", validation_fraction=1), trained)
    steps.run("bench.evaluate", {}, model=trained, data=text)
    assert main(["export", str(trained.path), "--out", str(steps.folder / "out")]) == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(steps.folder / "out")
    ids = torch.tensor(Codec.open(base.path).encode(["some other text"]))
    assert_allclose(steps.metrics["validation/loss"], theirs(ids, labels=ids).loss.item(), **PROBE)
    capsys.readouterr()
    assert main(["generate", str(trained.path), "--prompt", "sky?", "--max-tokens", "2"]) == 0
    assert capsys.readouterr().out.startswith("sky?")


def test_the_reference_may_be_another_model(steps):
    (model, _), (_, other) = imported(steps), imported(steps, "llama", "other")
    tokens = steps.encode(steps.read("a.jsonl", jsonl(*PAIRS), task="dpo"), model)
    data = steps.run(
        "dpo.reference", {"source": str(steps.folder / "other")}, model=model, data=tokens
    )
    batch = open_split(data, "train").batch(range(3))
    assert_allclose(batch["reference"], their_log_p(other, batch).detach(), **PROBE)


def sides(tokenizer, data):
    """Each side's whole text, and the part of it that is scored."""
    decode, [row] = Codec.open(tokenizer.path).pipeline.decode, rows(data)
    found = []
    for side in (0, 1):
        tokens, targets = row["pair_tokens"][side::2], row["pair_targets"][side::2]
        end = max(at for at, target in enumerate(targets) if target != IGNORED)
        whole, kept = [*tokens[: end + 1], targets[end]], [t for t in targets if t != IGNORED]
        found.append((decode(whole, False), decode(kept, False)))
    return found


def as_csv(row):
    file = io.StringIO()
    csv.writer(file).writerows([row, [json.dumps(cell) for cell in row.values()]])
    return file.getvalue()


SHAREGPT = {"conversations": [{"from": "human", "value": "sky?"}]}
SHAREGPT |= {
    "chosen": {"from": "gpt", "value": "blue"},
    "rejected": {"from": "gpt", "value": "red"},
}
EARLIER = [say("user", "hi"), say("assistant", "yo")]
TURN = "<|im_start|>{}\n{}<|im_end|>\n".format


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return imported(Steps(tmp_path_factory.mktemp("tokenizer")))[0]


@pytest.mark.parametrize(
    ("row", "config", "before"),
    [
        ({"prompt": ASKED, "chosen": YES, "rejected": NO}, {}, ""),
        ({"prompt": ASKED, "chosen": YES, "rejected": NO}, {"format": "csv"}, ""),
        ({"chosen": ASKED + YES, "rejected": ASKED + NO}, {}, ""),
        ({"prompt": "sky?", "chosen": ASKED + YES, "rejected": ASKED + NO}, {}, ""),
        ({"prompt": ASKED, "chosen": "blue", "rejected": "red"}, {}, ""),
        (SHAREGPT, {"prompt": "conversations"}, ""),
        ({"chosen": EARLIER + ASKED + YES, "rejected": EARLIER + ASKED + NO}, {}, TURN("user", "hi") + TURN("assistant", "yo")),
        ({"system": "Be brief.", "question": "sky?", "chosen": "blue", "rejected": "red"}, {"prompt": "question"}, TURN("system", "Be brief.")),
    ],
)  # fmt: skip
def test_every_conversational_form_gives_the_same_tokens(steps, tokenizer, row, config, before):
    name, text = ("a.csv", as_csv(row)) if config.get("format") else ("a.jsonl", jsonl(row))
    tokens = steps.encode(steps.read(name, text, task="dpo", **config), tokenizer)
    asked = before + TURN("user", "sky?") + "<|im_start|>assistant\n"
    replies = ["blue<|im_end|>", "red<|im_end|>"]
    assert sides(tokenizer, tokens) == [(asked + reply, reply) for reply in replies]


@pytest.mark.parametrize(
    "row",
    [{"prompt": "It is", "chosen": " red", "rejected": " rose"}, {"chosen": "It is red", "rejected": "It is rose"}],
)  # fmt: skip
def test_the_plain_form_has_no_template(steps, tokenizer, row):
    tokens = steps.encode(steps.read("a.jsonl", jsonl(row), task="dpo"), tokenizer)
    assert sides(tokenizer, tokens) == [("It is" + r, r) for r in (" red</s>", " rose</s>")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "sky?", "chosen": "blue", "rejected": "red"}, "do not begin alike"),
        ({"chosen": YES, "rejected": NO}, "not two replies to the same prompt"),
        ({"chosen": ASKED + YES, "rejected": EARLIER}, "not two replies to the same prompt"),
        (
            {"prompt": "sea?", "chosen": ASKED + YES, "rejected": ASKED + NO},
            "the prompt is not in it",
        ),
        ({"prompt": "sky?", "chosen": "blue", "rejected": None}, "rejected is empty"),
    ],
)
def test_what_is_no_pair_is_refused_with_its_line(steps, row, message):
    with pytest.raises(InputError, match=f"a.jsonl:1.*{message}"):
        steps.read("a.jsonl", jsonl(row), task="dpo")
