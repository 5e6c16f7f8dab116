"""Cached decoding gives the logits of a full pass, or is not used."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from plait.cli import main
from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.graph import calls
from plait.pipelines.inference import decoder
from plait.pipelines.inference.decoder import Decoder
from plait.pipelines.inference.generation import Sampling, Writer, pieces
from plait.pipelines.inference.kv_cache import decoding
from plait.pipelines.models.templates import template
from plait.pipelines.tokenization.codec import Codec
from tests.pipelines.models.twins import (
    CONTEXT,
    DECODERS,
    END,
    PROBE,
    backend_named,
    built,
    byte_tokenizer,
    output,
    save_twin,
    stirred,
    their_logits,
)
from tests.weights import read_weights

TEXT = np.random.default_rng(1).integers(END, size=CONTEXT + 3).tolist()
CODEC = Codec(byte_tokenizer(), {"eos_token": "<|endoftext|>"})


def decoded(model, lengths, backend="cpu"):
    running = Decoder(model.type, read_weights(model), backend_named(backend))
    return [running.backend.fetch(running.logits(TEXT[:n]))[0, 0] for n in lengths]


def windows(lengths):
    return [np.array([TEXT[:n][-CONTEXT:]]) for n in lengths]


def assert_equals_full_passes(model, lengths=(3, 4, 5, 9)):
    expected = [output(model, tokens=window)[0, -1] for window in windows(lengths)]
    assert_allclose(decoded(model, lengths), expected, **PROBE)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in DECODERS),
        ("mistral", "xla"),
        ("gpt2", "metal"),
        ("mixtral", "metal"),
    ],
)
def test_each_token_has_the_logits_of_transformers(name, backend, steps, tmp_path):
    twin = save_twin(tmp_path / "twin", name)
    model = steps.run("model.build", {"source": str(tmp_path / "twin")})
    assert len(decoding(model.type).caches) == 4
    lengths = [*range(7, len(TEXT) + 1), 2]  # Past the context, and then back.
    expected = [their_logits(twin, window)[0, -1] for window in windows(lengths)]
    assert_allclose(decoded(model, lengths, backend), expected, **PROBE)


def test_the_cache_grows_and_long_prompts_come_in_chunks(steps, monkeypatch):
    monkeypatch.setattr(decoder, "_LEAST_CAPACITY", 4)
    monkeypatch.setattr(decoder, "_CHUNK", 3)
    assert_equals_full_passes(built(steps, "llama"), (3, 4, 5, 15, 17))


def test_one_position_goes_through_the_head(steps):
    model = steps.run("model.lora", {"targets": "head"}, model=built(steps))
    heads = [c for c in calls(decoding(model.type).graph.body) if c.origin.path.startswith("head")]
    assert {call.outputs[0].shape[:2] for call in heads} == {(1, 1)}


def test_edited_models_keep_their_cache(steps):
    model = steps.run(
        "model.lora", {"targets": ["head", "**.q"], "dropout": 0.5}, model=built(steps)
    )
    model = steps.run("model.adapter", {"at": "**.mix"}, model=model)
    model = steps.run(
        "model.surgery", {"action": "insert", "at": "layers.0", "graph": "block"}, model=model
    )
    graft = {"target": "activations", "at": "head", "strength": 0.5}
    model = stirred(steps.run("model.graft", graft, model=model, donor=built(steps, "llama")))
    assert len(decoding(model.type).caches) == 2 * (3 + 2)
    assert_equals_full_passes(model)


MIXERS = {
    "running_sum": lambda x: T.cumsum(x, 1),
    "centred": lambda x: x - x.mean(1, keepdim=True),
    "shifted": lambda x: T.pad(x, 1, 1, 0)[:, :-1],
    "numbered": lambda x: x + T.arange(x.shape[1])[:, None],
    "by_length": lambda x: x / T.constant(x.shape[1]),
    "flipped": lambda x: T.flip(x, 1),
    "scrambled": lambda x: x.swap(1, 2).reshape(*x.shape),
    "compared": lambda x: T.tanh(x @ x.swap()) @ x,
}


@pytest.fixture
def own_op(monkeypatch):
    from plait.ops import registry

    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))

    def declare(function):
        @op("mine.layer")
        def layer(x: Value) -> Value:
            return function(x)

        return {"action": "insert", "at": "layers.0", "graph": "mine.layer"}

    return declare


@pytest.mark.parametrize("name", MIXERS)
def test_an_op_that_looks_across_positions_is_not_cached(name, steps, own_op):
    model = steps.run("model.surgery", own_op(MIXERS[name]), model=built(steps))
    assert "layers.0.new" in decoding(model.type).obstacle
    assert_equals_full_passes(model, (3, 4))


def test_an_op_that_keeps_to_its_position_is_cached(steps, own_op):
    surgery = own_op(lambda x: T.cumsum(x, 2) / abs(x).max(-1, keepdim=True))
    model = steps.run("model.surgery", surgery, model=built(steps))
    assert decoding(model.type).obstacle is None
    assert_equals_full_passes(model)


def test_attention_that_is_not_causal_is_recomputed_and_says_so(steps):
    model = built(steps, attention={"op": "attention.sdpa"})
    assert_equals_full_passes(model)
    notes = []
    Writer(model.type, read_weights(model), CODEC, backend_named("cpu"), Sampling(), notes.append)
    assert "layers.0.attn.mix (attention.sdpa)" in notes[0]


def writer(model, **settings):
    backend = backend_named("cpu")
    return Writer(model.type, read_weights(model), CODEC, backend, Sampling(**settings))


def test_sampling_keeps_to_the_likely_tokens_and_repeats_with_its_seed(steps):
    model = built(steps, vocab=300)
    logits = output(model, tokens=np.array([TEXT[:3]]))[0, -1, : CODEC.vocab]
    ranked = np.argsort(-logits)
    mass = np.cumsum(np.exp(logits[ranked]) / np.exp(logits).sum())
    for settings in ({"top_k": 3}, {"top_p": float(mass[1] + mass[2]) / 2}):
        sampler = writer(model, max_tokens=1, **settings)
        assert {next(sampler.tokens(TEXT[:3], seed)) for seed in range(60)} == set(ranked[:3])
    hot = writer(model, max_tokens=40, temperature=5)
    first, again, other = (list(hot.tokens(TEXT[:3], seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert max(first + other) < CODEC.vocab


def test_an_end_token_stops_the_text(steps, tmp_path):
    save_twin(folder := tmp_path / "twin", "qwen2")
    free = list(writer(steps.run("model.build", {"source": str(folder)}), max_tokens=6).tokens([1]))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, free[3]]}))
    stopped = writer(steps.run("model.build", {"source": str(folder)}), max_tokens=6).tokens([1])
    assert list(stopped) == free[: free.index(free[3])]


def test_text_streams_in_whole_characters():
    prompt, ids = CODEC.encode(["é", "a😀 日本"])
    assert list(pieces(CODEC, prompt, ids)) == ["a", "😀", " ", "日", "本"]
    assert list(pieces(CODEC, prompt, ids[:3])) == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_the_command_writes_what_transformers_writes(tmp_path, capsys):
    twin = save_twin(tmp_path, "llama3")
    ids = twin.generate(torch.tensor(CODEC.encode(["Once"])), max_new_tokens=9, do_sample=False)
    capsys.readouterr()
    assert main(["generate", str(tmp_path), "--prompt", "Once", "--max-tokens", "9"]) == 0
    assert capsys.readouterr().out == CODEC.decode(ids[0].tolist()) + "\n"
    for wrong, message in [(["--top-p", "2"], "top_p"), (["--chat"], "no chat template")]:
        assert main(["generate", str(tmp_path), *wrong]) == 2
        assert message in capsys.readouterr().err


def test_the_step_logs_samples(steps):
    tokenizer = steps.train(steps.read("a.txt", "abc\n"), "char")
    model = steps.run("model.build", {**template("gpt"), "layers": 1}, tokenizer=tokenizer)
    config = {"prompts": ["ab", ""], "samples": 2, "max_tokens": 20, "temperature": 1}
    made = steps.run("model.generate", config, model=model)
    samples = json.loads((made.path / "samples.json").read_text())
    assert [(s["prompt"], len(s["text"])) for s in samples] == [("ab", 20)] * 2 + [("", 20)] * 2
    assert len({sample["text"] for sample in samples}) == 4
    assert "ab" + samples[0]["text"] in (made.path / "attachments" / "samples.txt").read_text()


def test_a_classifier_cannot_generate(steps):
    data = steps.read("a.csv", "text,label\nx,a\ny,b\n", text="text", label="label")
    model = steps.run("model.build", {**template("gpt"), "vocab": 9}, data=data)
    with pytest.raises(InputError, match="is a classifier"):
        decoding(model.type)
