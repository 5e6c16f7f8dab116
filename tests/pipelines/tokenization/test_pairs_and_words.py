"""Pairs of texts and lists of words get the ids that transformers gives them."""

import itertools

import pytest
import transformers

from plait.pipelines.data import hub
from plait.pipelines.data.framing import Framing
from plait.pipelines.tokenization.examples import RowEncoder
from plait.pipelines.tokenization.load import load_codec

BERT = "dslim/bert-base-NER"
TOKENIZERS = [
    BERT,
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
    pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.long),
]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_pairs_are_framed_and_cut_and_words_aligned_as_in_transformers(name, on_hub):
    codec = load_codec(hub.resolve(on_hub(name)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = [(" cat" * a, " dog" * b) for a, b in itertools.product(range(1, 9), repeat=2)]
    for limit in (9, 10):
        encoder = RowEncoder(codec, Framing(max_length=limit, truncate=True))
        expected = tokenizer(pairs, truncation=True, max_length=limit, return_token_type_ids=True)
        found = encoder.inputs(pairs)
        assert [row["tokens"].tolist() for row in found] == expected["input_ids"]
        assert [row["token_types"].tolist() for row in found] == expected["token_type_ids"]

    words = ["Zyxwv", "isn't", "@in", "Tromsø", ",", "1,200"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    expected = tokenizer(words, is_split_into_words=True)
    ((tokens, starts),) = RowEncoder(codec, Framing()).words([words])
    assert tokens.tolist() == expected["input_ids"]
    firsts = {expected.word_to_tokens(number).start: number for number in range(len(words))}
    assert starts.tolist() == [firsts.get(place, -1) for place in range(len(tokens))]


def test_a_word_that_the_tokenizer_drops_is_still_tagged(on_hub):
    codec = load_codec(hub.resolve(on_hub(BERT)))
    ((tokens, starts),) = RowEncoder(codec, Framing()).words([["a", "\u200b", "b"]])
    assert (tokens[2], starts.tolist()) == (codec.unknown, [-1, 0, 1, 2, -1])
