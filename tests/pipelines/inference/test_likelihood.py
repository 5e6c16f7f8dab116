"""A continuation's score is that of one plain pass over its text, whatever it is scored beside."""

import numpy as np
import pytest
import tokenizers
import torch
from numpy.testing import assert_allclose

from plait.errors import InputError
from plait.ops.graph import calls
from plait.pipelines.inference import likelihood
from plait.pipelines.inference.likelihood import Likelihood, Scoring
from plait.pipelines.inference.prompts import Pair, Prompter
from plait.pipelines.tokenization.codec import Codec
from tests.pipelines.models.twins import END, PROBE, backend_named, built, save_twin, their_logits
from tests.weights import read_weights


def their_score(twin, pair):
    logits = torch.tensor(their_logits(twin, [pair.inputs]))[0, -len(pair.continuation) :]
    wanted = torch.tensor(pair.continuation)
    log_p = logits.log_softmax(-1).gather(1, wanted[:, None]).sum()
    return float(log_p), bool((logits.argmax(-1) == wanted).all())


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((n, "cpu") for n in ("gpt2", "llama3", "mistral", "mixtral")),
        ("gpt2", "xla"),
        ("mistral", "metal"),
    ],
)
def test_scores_are_those_of_transformers(name, backend, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(likelihood, "_WIDTH_ON_A_CPU", 40)
    twin, draw = save_twin(tmp_path / "twin", name), np.random.default_rng(0)
    model = steps.run("model.build", {"source": str(tmp_path / "twin")})

    def text(most):  # Of few tokens, so that many texts start alike, or are equal.
        return draw.integers(3, size=draw.integers(1, most)).tolist()

    contexts = [text(16) for _ in range(8)]
    pairs = [Pair(context, text(9)) for context in contexts for _ in range(3)]
    for context in contexts[:2]:
        greedy = twin.generate(torch.tensor([context]), max_new_tokens=3)[
            0, len(context) :
        ].tolist()
        pairs += [Pair(context, greedy), Pair(context, [*greedy[:2], 0])]
    engine = Likelihood(model.type, read_weights(model), backend_named(backend))
    found, greedy = zip(*engine(pairs), strict=True)
    expected, their_greedy = zip(*(their_score(twin, pair) for pair in pairs), strict=True)
    assert_allclose(found, expected, **PROBE)
    assert greedy == their_greedy and any(greedy)
    assert_allclose(engine(pairs[:1])[0].log_likelihood, expected[0], **PROBE)


def test_a_prompt_is_computed_once_for_all_its_choices(steps, monkeypatch):
    model = built(steps)
    monkeypatch.setattr(likelihood, "_WIDTH_ON_A_CPU", 4)
    engine = Likelihood(model.type, read_weights(model), backend_named("cpu"))
    rows = engine._rows([Pair([1, 2], [n, n, n]) for n in range(5)])
    assert [row.tree.tokens for row in rows] == [[1, 2, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]]


def test_only_what_is_scored_goes_through_the_head(steps):
    model = steps.run("model.lora", {"targets": "head"}, model=built(steps))
    for graph in Scoring.of(model.type).graphs:
        heads = [call for call in calls(graph.body) if call.origin.path.startswith("head")]
        assert {str(call.outputs[0].shape[1]) for call in heads} == {"picks"}


def test_texts_are_cut_up_as_the_harness_does(steps):
    vocab = {"a": 0, "b": 1, " ": 2, " b": 3, "ab": 4, "</s>": 5}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [(" ", "b"), ("a", "b")]))
    prompter = Prompter(built(steps).type, Codec(pipeline, {"eos_token": "</s>"}))
    assert prompter.pairs([("a ", "b"), ("a", " b"), ("a", "ba"), ("", "ab"), (" ", "b")]) == [
        ([0], [3]),
        ([0], [3]),
        ([0], [0]),  # The joined text is cut at the context's count, although its token differs.
        ([5], [4]),
        ([5], [3]),
    ]
    with pytest.raises(InputError, match="'b' adds no token to 'a'"):
        prompter.pairs([("a", "b")])


def test_a_pair_loses_the_start_of_its_context():
    assert Pair([1, 2, 3], [4, END]).cut_to(3) == ([2, 3], [4, END])
    assert Pair([1, 2], [3]).cut_to(9) == ([1, 2], [3])
    with pytest.raises(InputError, match="has 2 tokens, but the model takes 1"):
        Pair([1], [2, 3]).cut_to(1)
