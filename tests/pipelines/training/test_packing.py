"""What shares a window is computed as if it were alone, or else packing is refused."""

import numpy as np
import pytest
import torch

from plait.errors import InputError
from plait.ops.passes import select
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.packed import best_fit, open_training
from plait.pipelines.training.packing import training_graph
from plait.pipelines.training.settings import Training
from tests.pipelines.models.twins import END, backend_named, built, output, save_twin, their_logits
from tests.pipelines.steps import jsonl
from tests.templates import model_of
from tests.weights import read_weights

PACKED = Training(steps=1, batch_size=1, pack=True)
LENGTHS = [(7, 1, 12), (3, 9, 8)]
TOKENS = np.random.default_rng(0).integers(END, size=(2, 20))
WINDOWS = {
    "tokens": TOKENS,
    "mask": np.ones(TOKENS.shape, bool),
    "segments": np.array([np.repeat([1, 2, 3], each) for each in LENGTHS]),
    "positions": np.array([np.concatenate([*map(np.arange, each)]) for each in LENGTHS]),
}
EXCHANGES = [{"prompt": f"{n}^{n % 3}=", "response": str(n ** (n % 3))} for n in range(0, 400, 13)]
BLOCKS = {"op": "attention.flash", "config": {"causal": True, "block_size": 6}}


def assert_each_is_as_alone(model, backend, alone):
    graph = select(training_graph(model.type, PACKED), ["logits"])
    together = backend_named(backend).run(graph, read_weights(model) | WINDOWS)["logits"]
    for row, segments in enumerate(WINDOWS["segments"]):
        for own in (segments == number for number in (1, 2, 3)):
            expected = alone(TOKENS[row, own][None])[0]
            np.testing.assert_allclose(together[row, own], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("family", ["gpt2", "llama3", "mistral", "mixtral"])
def test_a_row_has_the_logits_that_transformers_gives_it_alone(steps, family, backend):
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    twin = save_twin(steps.folder / "twin", family, **(quiet if family == "gpt2" else {}))
    model = steps.run("model.build", {"source": str(steps.folder / "twin")})
    assert_each_is_as_alone(model, backend, lambda tokens: their_logits(twin, tokens))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt", {}),
        ("gpt", {"attention": BLOCKS}),
        ("llama", {"kv_heads": 1}),
        ("llama", {"window": 4}),
        ("mixtral", {}),
    ],
)
def test_a_row_of_a_template_has_its_logits_alone(steps, name, settings):
    model = built(steps, name, **settings)
    assert_each_is_as_alone(model, "cpu", lambda tokens: output(model, tokens=tokens))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_model_that_looks_across_rows_in_another_way_is_refused(dim):
    model = model_of("gpt", activation={"op": "math.softmax", "config": {"dim": dim}})
    with pytest.raises(InputError, match=r"train.pack.*mlp.act .* cannot be kept apart"):
        training_graph(model, PACKED)


def test_a_loss_that_weighs_each_row_alike_is_refused():
    graph = {
        "each": {"op": "math.div", "in": ["objective.loss.sum", "objective.loss.count"]},
        "loss": {"op": "objective.mean", "in": "each"},
    }
    model = model_of("gpt", graph=graph, outputs={"loss": "loss"})
    with pytest.raises(InputError, match=r"model.objective .* cannot be kept apart"):
        training_graph(model, PACKED)


@pytest.mark.parametrize("seed", range(5))
def test_best_fit_overfills_no_window_and_wastes_little(seed):
    lengths = np.random.default_rng(seed).integers(1, 65, size=2000)
    filled = np.bincount(best_fit(lengths, 64 + 40 * seed), lengths)
    assert 0 < filled.min() <= filled.max() <= 64 + 40 * seed
    assert filled.mean() > 0.97 * (64 + 40 * seed)


def instructions(steps, family="llama"):
    twin = save_twin(steps.folder / "twin", family)
    (steps.folder / "twin/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    model = steps.run("model.build", {"source": str(steps.folder / "twin")})
    roles = {"prompt": "prompt", "response": "response"}
    return twin, model, steps.encode(steps.read("rows.jsonl", jsonl(*EXCHANGES), **roles), model)


def test_an_epoch_holds_each_row_once_and_whole(steps):
    _, _, data = instructions(steps)
    packed, plain = open_training(data, 24, isolated=True), open_split(data, "train")
    batch, found = packed.training_batch(range(packed.epoch_size)), []
    for number in np.unique(batch["segments"][batch["mask"]]):
        own = batch["segments"] == number
        assert batch["positions"][own].tolist() == list(range(own.sum()))
        found.append([batch[name][own].tolist() for name in ("tokens", "targets")])
    rows = (plain.batch([n]) for n in range(len(plain)))
    assert sorted(found) == sorted(
        [r["tokens"][0].tolist(), r["targets"][0].tolist()] for r in rows
    )
    assert (batch["targets"][~batch["mask"]] == -100).all()


def test_an_update_on_packed_rows_is_that_of_pytorch_on_each_row(steps):
    twin, model, data = instructions(steps)
    windows = open_training(data, 24, isolated=True).epoch_size
    config = {"steps": 1, "optimizer": {"op": "train.optimizer.sgd", "lr": 0.5}}
    config |= {"schedule": {"kind": "constant", "warmup": 0}}
    plain = steps.run("train.fit", {**config, "batch_size": len(EXCHANGES)}, model=model, data=data)
    unpacked = steps.metrics
    config |= {"batch_size": windows, "micro_batch_size": 4, "pack": True}
    packed = steps.run("train.fit", config, model=model, data=data)

    rows = open_split(data, "train").batch(range(len(EXCHANGES)))
    logits = twin(input_ids=torch.tensor(rows["tokens"])).logits
    loss = torch.nn.functional.cross_entropy(logits.swapaxes(1, 2), torch.tensor(rows["targets"]))
    loss.backward()
    torch.optim.SGD(twin.parameters(), lr=0.5).step()
    assert steps.metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(output(packed), their_logits(twin), atol=1e-4, rtol=1e-4)
    assert packed.type == plain.type
    assert unpacked["train/padding"] == pytest.approx(1 - rows["mask"].mean())
    assert steps.metrics["train/padding"] == pytest.approx(1 - rows["mask"].sum() / (windows * 24))


def test_isolated_documents_end_at_the_end_token(steps):
    data = steps.read(
        "c.jsonl", jsonl(*({"text": t} for t in ["abc", "d", "efgh"])), task="pretrain"
    )
    tokens = steps.encode(data, steps.train(data, "byte"))
    batch = open_training(tokens, 8, isolated=True).training_batch([1, 0])
    assert batch["segments"].tolist() == [[1, 1, 1, 2, 2, 3, 3, 3], [1, 1, 1, 1, 2, 2, 3, 3]]
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 1, 0, 1, 2], [0, 1, 2, 3, 0, 1, 0, 1]]


def test_isolation_trains_on_each_document_alone(steps):
    texts, model = ["abc", "d", "efgh"], built(steps, "gpt")
    data = steps.read("c.jsonl", jsonl(*({"text": text} for text in texts)), task="pretrain")
    tokens = steps.encode(data, steps.train(data, "byte"))
    steps.run("train.fit", {"steps": 1, "batch_size": 1, "isolate": True}, model=model, data=tokens)
    documents = [[*text.encode(), END] for text in texts]
    logits = np.concatenate([output(model, tokens=np.array([ids]))[0] for ids in documents])
    targets = torch.tensor(np.concatenate(documents)[1:])
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), targets)
    assert steps.metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert steps.metrics["train/padding"] == 0


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [("pretrain", "pack", "the data is one stream"), ("language", "isolate", "is for documents")],
)
def test_a_setting_for_the_other_kind_of_data_is_refused(steps, task, setting, message):
    data = steps.read("c.jsonl", jsonl({"text": "some"}), task=task)
    tokens, config = steps.encode(data, steps.train(data, "byte")), {"steps": 1, "batch_size": 1}
    with pytest.raises(InputError, match=message):
        steps.run("train.fit", {**config, setting: True}, model=built(steps), data=tokens)
