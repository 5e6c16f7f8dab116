"""Cached decoding gives the logits of a full pass, or is not used."""

import json

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from plait.cli import main
from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.pipelines.inference import decoder
from plait.pipelines.inference.decoder import open_decoder
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.kv_cache import decoding
from plait.pipelines.inference.likelihood import Likelihood
from plait.pipelines.inference.prompts import Pair
from plait.pipelines.inference.sampling import Sampling
from plait.pipelines.inference.streaming import TextStream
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
from tests.pipelines.steps import jsonl
from tests.weights import read_weights

TEXT = np.random.default_rng(1).integers(END, size=CONTEXT + 3).tolist()
CODEC = Codec(byte_tokenizer(), {"eos_token": "<|endoftext|>"})


def decoded(model, lengths, backend="cpu"):
    running = open_decoder(model.type, read_weights(model), backend := backend_named(backend))
    return [backend.fetch(running.logits({0: w[0].tolist()}))[0, 0] for w in windows(lengths)]


def windows(lengths):
    return [np.array([TEXT[:n][-CONTEXT:]]) for n in lengths]


def assert_equals_full_passes(model, lengths=(3, 4, 5, 9)):
    expected = [output(model, tokens=window)[0, -1] for window in windows(lengths)]
    assert_allclose(decoded(model, lengths), expected, **PROBE)
    pairs = [Pair(TEXT[:n], [token]) for n in lengths for token in (5, 6)]
    scores = Likelihood(model.type, read_weights(model), backend_named("cpu"))(pairs)
    log_p = torch.tensor(np.array(expected)).log_softmax(-1)[:, 5:7].flatten()
    assert_allclose([score.log_likelihood for score in scores], log_p, **PROBE)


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


@pytest.mark.parametrize(
    ("name", "backend"), [("gpt2", "cpu"), ("mistral", "cpu"), ("mixtral", "cpu"), ("gpt2", "xla")]
)
def test_a_row_has_its_own_logits_whatever_its_neighbours(
    name, backend, steps, tmp_path, monkeypatch
):
    """Rows of any lengths, which share a start, outgrow the cache, and end at different times."""
    monkeypatch.setattr(decoder, "_LEAST_CAPACITY", 4)
    monkeypatch.setattr(decoder, "_CHUNK_OF_ALL_ROWS", 20)
    twin = save_twin(tmp_path / "twin", name)
    model, backend = (
        steps.run("model.build", {"source": str(tmp_path / "twin")}),
        backend_named(backend),
    )
    running, draw = open_decoder(model.type, read_weights(model), backend), np.random.default_rng(0)
    for first in (0, 5):
        texts = {first + n: TEXT[:3] + draw.integers(END, size=3 * n).tolist() for n in range(5)}
        while texts:
            logits = backend.fetch(running.logits(texts))
            found = dict(zip(running.rows, logits, strict=True))
            for number, text in texts.items():
                assert_allclose(found[number][0], their_logits(twin, [text])[0, -1], **PROBE)
                text.append(int(draw.integers(END)))
            del texts[sorted(texts)[(len(texts) - 1) // 2]]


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


def tokens(writer, prompts, seed=0):
    return [reply.tokens for reply in writer.replies(prompts, seed)]


def test_sampling_keeps_to_the_likely_tokens_and_repeats_with_its_seed(steps):
    model = built(steps, vocab=300)
    logits = output(model, tokens=np.array([TEXT[:3]]))[0, -1, : CODEC.vocab]
    ranked = np.argsort(-logits)
    mass = np.cumsum(np.exp(logits[ranked]) / np.exp(logits).sum())
    for settings in ({"top_k": 3}, {"top_p": float(mass[1] + mass[2]) / 2}):
        sampler = writer(model, max_tokens=1, **settings)
        assert {token for [token] in tokens(sampler, [TEXT[:3]] * 60)} == set(ranked[:3])
    hot = writer(model, max_tokens=40, temperature=5)
    first, again, other = (tokens(hot, [TEXT[:3]], seed)[0] for seed in (1, 1, 2))
    assert first == again != other
    assert max(first + other) < CODEC.vocab
    assert tokens(hot, [TEXT[:3], TEXT[:9], TEXT[3:6]], 1)[0] == first


def test_an_end_token_stops_the_text(steps, tmp_path):
    save_twin(folder := tmp_path / "twin", "qwen2")
    [free] = tokens(writer(steps.run("model.build", {"source": str(folder)}), max_tokens=6), [[1]])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, free[3]]}))
    stopped = writer(steps.run("model.build", {"source": str(folder)}), max_tokens=6)
    assert tokens(stopped, [[1]]) == [free[: free.index(free[3])]]


def with_own_settings(steps, **settings):
    save_twin(folder := steps.folder / "twin", "qwen2")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, **settings}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return steps.run("model.build", {"source": str(folder)}), theirs


def test_a_batch_is_what_transformers_writes_with_the_models_own_settings(steps, tmp_path):
    model, theirs = with_own_settings(steps, repetition_penalty=3.0, max_new_tokens=12)
    prompts = [TEXT[:2], TEXT[5:16], TEXT[2:9]]
    expected = [theirs.generate(torch.tensor([p]))[0, len(p) :].tolist() for p in prompts]
    expected = [[token for token in text if token != END] for text in expected]
    assert tokens(writer(model), prompts) == expected
    assert tokens(writer(model, own_settings=False, max_tokens=12), prompts) != expected
    assert main(["export", str(model.path), "--out", str(tmp_path / "out")]) == 0
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").repetition_penalty == 3


def test_a_model_that_samples_draws_from_the_tokens_that_transformers_does(steps):
    model, theirs = with_own_settings(steps, do_sample=True, temperature=0.3, top_p=0.3)
    told = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    odds = theirs.generate(torch.tensor([TEXT[:3]]), **told).scores[0][0].softmax(-1).numpy()
    drawn = np.ravel(tokens(writer(model, max_tokens=1), [TEXT[:3]] * 2000))
    assert set(drawn) == set(np.flatnonzero(odds)) and len(set(drawn)) > 1
    assert_allclose(np.bincount(drawn, minlength=len(odds)) / len(drawn), odds, atol=0.04)
    greedy = writer(model, max_tokens=1, temperature=0)
    assert tokens(greedy, [TEXT[:3]] * 9) == [[odds.argmax()]] * 9


def test_a_setting_that_is_not_applied_is_refused(steps):
    model, _ = with_own_settings(steps, num_beams=4)
    with pytest.raises(InputError, match="sets num_beams, which Plait does not apply"):
        steps.run("model.generate", {}, model=model)
    steps.run("model.generate", {"own_settings": False, "max_tokens": 1}, model=model)


def pieces(ids, stops=()):
    stream, found = TextStream(CODEC, CODEC.encode(["é"])[0], stops), []
    for token in ids:
        found += [] if stream.stopped else [stream.add(token)]
    return list(filter(None, [*found, stream.rest()]))


def test_text_streams_in_whole_characters():
    [ids] = CODEC.encode(["a😀 日本"])
    assert pieces(ids) == ["a", "😀", " ", "日", "本"]
    assert pieces(ids[:3]) == ["a", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("aENDb", "a"), ("aENbEEND", "aENbE"), ("aEN", "aEN"), ("aEN日END", "aE")],
)
def test_a_text_ends_before_the_first_stop_string(text, expected):
    assert "".join(pieces(CODEC.encode([text])[0], ["END", "N日"])) == expected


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


def test_the_step_continues_the_rows_of_a_data_set_to_a_stop_string(steps):
    prompts = ["a", "abcab", "cc", "b" * 20]
    data = steps.read("a.jsonl", jsonl(*({"q": q} for q in prompts)), text="q")
    settings = {**template("gpt"), "layers": 1, "width": 16, "context": CONTEXT}
    model = stirred(steps.run("model.build", settings, tokenizer=steps.train(data, "char")))

    def texts(inputs=None, **config):
        config |= {"max_tokens": 12, "temperature": 9}
        made = steps.run("model.generate", config, model=model, **(inputs or {}))
        return [sample["text"] for sample in json.loads((made.path / "samples.json").read_text())]

    whole = texts(prompts=prompts, batch_size=1)
    cut = [text.partition("ab")[0] for text in whole]
    assert texts({"data": data}, split="train", stop="ab") == cut != whole
    with pytest.raises(InputError, match="has both `prompts` and the input `data`"):
        texts({"data": data}, prompts=prompts)


def test_a_classifier_cannot_generate(steps):
    data = steps.read("a.csv", "text,label\nx,a\ny,b\n", text="text", label="label")
    model = steps.run("model.build", {**template("gpt"), "vocab": 9}, data=data)
    with pytest.raises(InputError, match="is a classifier"):
        decoding(model.type)
