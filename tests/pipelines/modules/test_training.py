"""A torch module trains as it does in a plain loop, with all that a graph gets."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import plait
from plait.api.composition import App
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from tests.launching import run_inline, series, states, write_topics
from tests.pipelines.modules import nets
from tests.pipelines.modules.training import (
    SHORT,
    TEXT,
    examples_of,
    folder_of,
    next_token_loss,
    plain_loop,
    tensors,
)
from tests.weights import arrays_in

ROWS = ["tokenizer=char", "data.path=topics.csv", "data.text=text", "data.label=label", *SHORT]


def seeded(cls, *arguments):
    torch.manual_seed(0)
    return cls(*arguments)


def vocab_of(trial):
    return trial.records["tokenizer"].type.vocab


@pytest.mark.parametrize("name", ["Net", "Stateful", "OwnLoss"])
def test_losses_weights_buffers_and_score_are_a_plain_loops(choose, name):
    trial = run_inline(*TEXT, choose(f"nets.{name}"), "train.eval_every=2")
    net = seeded(nets.Stateful if name == "Stateful" else nets.Net, vocab_of(trial))
    assert series(trial, "train/loss") == pytest.approx(plain_loop(net, examples_of(trial)), 1e-5)
    stored = load_file(folder_of(trial) / "model.safetensors")
    expected = {
        n: x for n, x in net.state_dict().items() if (name, n) != ("Stateful", "head.weight")
    }
    torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)
    held_out = examples_of(trial, "validation")
    score = next_token_loss(net.eval(), tensors(held_out.batch(range(len(held_out)))))
    metrics = trial.result.metrics
    assert metrics["validation/loss"] == pytest.approx(score.item(), 1e-5)
    assert metrics["model/parameters"] == sum(x.numel() for x in net.parameters())
    assert "train/flops_per_second" not in metrics


def test_a_resumed_run_reaches_the_same_bits(choose):
    noisy = [*TEXT, choose("nets.Stateful", noise=0.2), "train.micro_batch_size=2"]
    whole = run_inline(*noisy, "checkpoint.milestones=[3]")
    (third,) = folder_of(whole).glob("checkpoints/*3")
    resumed = run_inline(*noisy, f"checkpoint.resume={third}")
    assert folder_of(resumed) != folder_of(whole)
    np.testing.assert_equal(arrays_in(folder_of(resumed)), arrays_in(folder_of(whole)))
    assert arrays_in(folder_of(resumed))["seen"] == 12


def test_its_code_and_the_files_that_it_is_given_are_in_the_key(choose, folder):
    (folder / "bias.txt").write_text("1")
    settings = {"_target_": "nets.Settings", "vocab": "$vocab", "table": "bias.txt"}
    overrides = [*TEXT, choose("nets.Configured", settings=settings), "train.steps=1"]
    source = (folder / "nets.py").read_text()
    run_inline(*overrides)
    (folder / "nets.py").write_text(f"# A comment.\n{source}")
    assert states(run_inline(*overrides))["train"] == "cached"
    (folder / "nets.py").write_text(source.replace("(tokens))[0])", "(tokens))[0] * 2)"))
    assert states(run_inline(*overrides))["train"] == "ran"
    (folder / "bias.txt").write_text("2")
    assert states(run_inline(*overrides))["train"] == "ran"


@pytest.mark.parametrize(("precision", "close"), [("fp64", 1e-5), ("bf16", 2e-2)])
@pytest.mark.long
def test_another_precision_changes_only_the_rounding(choose, precision, close):
    trial = run_inline(*TEXT, choose("nets.Stateful"), f"train.precision={precision}")
    expected = plain_loop(seeded(nets.Stateful, vocab_of(trial)), examples_of(trial))
    assert series(trial, "train/loss") == pytest.approx(expected, close)
    assert (series(trial, "train/loss") == pytest.approx(expected, 1e-5)) == (precision == "fp64")


def test_it_generates_over_the_window_of_its_training_and_is_exported(choose, folder, capsys):
    trial = run_inline(*TEXT, choose("nets.Net"))
    named = [str(folder_of(trial)), "--imports", "nets"]
    assert main(["export", *named, "--format", "torch", "--out", "out"]) == 0
    net = nets.Net(vocab_of(trial))
    net.load_state_dict(load_file("out/model.safetensors"))
    vocab = json.loads((folder / "out/tokenizer.json").read_text())["model"]["vocab"]
    text, letters = "the q", {number: letter for letter, number in vocab.items()}
    for _ in range(12):
        text += letters[net(torch.tensor([[vocab[c] for c in text[-8:]]]))[0, -1].argmax().item()]
    capsys.readouterr()
    assert main(["generate", *named, "--prompt", "the q", "--max-tokens", "12"]) == 0
    assert capsys.readouterr().out == f"{text}\n"


def test_a_classifier_of_texts_trains_predicts_and_is_a_source(choose, folder):
    write_topics(folder)
    trial = run_inline("experiment=classify", choose("nets.Bag"), *ROWS)
    net = seeded(nets.Bag, vocab_of(trial), 3)
    net.embed.sparse = False
    expected = plain_loop(
        net,
        examples_of(trial, context=None),
        lambda net, batch: F.cross_entropy(net(batch["tokens"], batch["mask"]), batch["label"]),
    )
    assert series(trial, "train/loss") == pytest.approx(expected, 1e-5)
    source = ["experiment=classify", f"model.source={folder_of(trial)}", *ROWS[1:4]]
    again = run_inline(*source, "pipeline=evaluate", "data.validation_fraction=0.1")
    assert again.result.metrics["validation/loss"] == trial.result.metrics["validation/loss"]
    loaded, texts = plait.load(folder_of(trial), imports="nets"), ["123", "first words 123"]
    vocab = json.loads((folder_of(trial) / "tokenizer.json").read_text())["model"]["vocab"]
    for text, row in zip(texts, loaded.predict(texts), strict=True):
        ids = torch.tensor([[vocab[letter] for letter in text]])
        (chances,) = net(ids, torch.ones_like(ids)).softmax(1)
        assert row["prediction"] == loaded.labels[chances.argmax()]
        assert row["probability"] == pytest.approx(chances.max().item(), 1e-4)
    torch.testing.assert_close(loaded.to_torch().state_dict(), net.state_dict())
    with pytest.raises(InputError, match="whose arguments are fixed"):
        run_inline(*source, "+model.dropout=0.5")
    with pytest.raises(InputError, match="whose head cannot be replaced"):
        run_inline(*source, "+model.new_head=true")


@pytest.mark.long
def test_a_body_gets_the_head_of_any_task(choose, folder):
    rows = "".join(f"{'a' * (n % 5)}b{n},{n % 5}\n" for n in range(60))
    (folder / "rows.csv").write_text(f"text,target\n{rows}")
    data = ["experiment=regress", "tokenizer=char", "data.path=rows.csv"]
    trial = run_inline(*data, choose("nets.Body"), *SHORT)
    assert arrays_in(folder_of(trial)).keys() == {"embed.weight", "head.weight"}
    assert "validation/rmse" in trial.result.metrics


@pytest.mark.long
def test_a_tagger_gives_the_logits_of_its_tasks_head(choose, folder):
    (folder / "a.conll").write_text("".join(f"x{n}\tB-A\ny\tO\n\n" for n in range(40)))
    data = ["experiment=tag", "tokenizer=char", "data.path=a.conll"]
    trial = run_inline(*data, choose("nets.Tagger"), *SHORT)
    net = seeded(nets.Tagger, vocab_of(trial), 2)
    net.embed.sparse = False
    expected = plain_loop(
        net,
        examples_of(trial, context=None),
        lambda net, batch: F.cross_entropy(net(batch["tokens"]).mT, batch["tag_ids"]),
    )
    assert series(trial, "train/loss") == pytest.approx(expected, 1e-5)


@pytest.mark.long
def test_images_go_to_pytorchs_own_layers_without_the_experiments_model_keys(choose):
    layers = [
        {"_target_": "torch.nn.Flatten"},
        {"_target_": "torch.nn.LazyLinear", "out_features": "$classes"},
    ]
    chosen = choose("torch.nn.Sequential", _args_=layers)
    digits = ["experiment=digits", "data.limit=200", chosen, *SHORT, "optimizer.weight_decay=0"]
    trial = run_inline(*digits)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    net.load_state_dict(load_file(folder_of(trial, "model") / "model.safetensors"))
    expected = plain_loop(
        net,
        examples_of(trial, step="data", context=None),
        lambda net, batch: F.cross_entropy(net(batch["image"].float()), batch["label"]),
    )
    assert series(trial, "train/loss") == pytest.approx(expected, 1e-4)
    other_seed = run_inline(*digits, "seed=1")
    first = [arrays_in(folder_of(each, "model"))["1.weight"] for each in (trial, other_seed)]
    assert not np.array_equal(*first)


def test_a_target_takes_a_templates_place_and_keeps_only_what_the_user_wrote(choose, folder):
    typed = App().compose(["experiment=llama", "+model._target_=nets.Net", "model.width=128"])
    (folder / "conf/experiment").mkdir()
    (folder / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\nmodel: {_target_: nets.Net, width: 128}"
    )
    for composed in (typed, App().compose(["experiment=mine"])):
        section = composed.values["model"]
        assert section == {"source": None, "revision": "main", "_target_": "nets.Net", "width": 128}


def test_a_plan_counts_its_parameters_and_makes_up_no_flops(choose, capsys):
    overrides = [*TEXT, choose("nets.Net", vocab=50)]
    report = plait.plan(overrides)["model"]
    assert report["parameters"] == sum(x.numel() for x in nets.Net(50).parameters())
    assert report["flops"]["training"] is None
    assert main(["plan", *overrides]) == 0
    assert "FLOPs or activations" in capsys.readouterr().out


def test_muon_moves_only_the_hidden_matrices(choose):
    plan = compile_plan(App().compose([*TEXT[:3], choose("nets.Net"), "optimizer=muon"]))
    _, update = plan.steps["train"].step.graphs(plan.types["model"])
    usual = update.rules["rnn.weight_ih_l0"].config
    matrices = [name for name in update.rules if "weight" in name]
    assert [name for name in matrices if update.rules[name].config != usual] == [
        "embed.weight",
        "head.weight",
    ]


@pytest.mark.parametrize(
    ("target", "arguments", "overrides", "said"),
    [
        ("Net", {}, ["backend=xla"], "the xla backend cannot run the torch module nets.Net"),
        ("Net", {}, ["backend=metal"], "the metal backend cannot run the torch module nets.Net"),
        ("Net", {}, ["train.workers=2", "train.strategy=fsdp"], "fsdp cannot find the layers of"),
        ("Net", {}, ["train.activation_checkpointing=true"], "use torch.utils.checkpoint"),
        ("Net", {}, ["train.isolate=true", "data.task=pretrain"], r"\(nets.Net\) looks across"),
        ("Net", {}, ["train.context=null"], "train.context: is needed"),
        ("Net", {}, ["+steps.lora={op: model.lora, in: model}"], "cannot edit the torch module"),
        ("Net", {}, ["model.source=."], "is set beside model._target_"),
        ("Nett", {}, [], "cannot import nets.Nett: .* has no attribute 'Nett'"),
        ("Net", {"depth": 2}, [], "nets.Net cannot be built: TypeError: .* argument 'depth'"),
        ("Net", {"vocab": 5}, [], r"(?s)fails on tokens .* ids below \d+: IndexError.*nets.py:\d+"),
        ("Bag", {}, [], "model.classes: is not set"),
        ("Settings", {}, [], "gives a Settings, and not an nn.Module"),
        ("SeesAhead", {}, [], "depend on later tokens"),
        ("LastOnly", {}, [], r"must give logits of the shape \[batch, time, "),
        ("LosesALoss", {}, [], "which would not be trained on"),
        ("WantsMore", {}, [], "forward takes `state`"),
        ("ExtraState", {}, [], "has the state _extra_state"),
        ("Unmasked", {}, ROWS[1:4], "reads the padding"),
        ("Bag", {"classes": 2}, ROWS[1:4], r"shape \[batch, 3\], but gives \[batch, 2\]"),
    ],
)
def test_what_cannot_work_is_refused_before_training(
    choose, folder, target, arguments, overrides, said
):
    write_topics(folder)
    with pytest.raises(InputError, match=said):
        run_inline(*TEXT, choose(f"nets.{target}", **arguments), *overrides)


def test_a_stated_vocabulary_is_held_to_the_tokenizers_and_not_to_a_stand_in(choose):
    trial = run_inline(*TEXT, choose("nets.Net", vocab=40), "train.steps=1")
    assert arrays_in(folder_of(trial))["head.bias"].shape == (40,)
