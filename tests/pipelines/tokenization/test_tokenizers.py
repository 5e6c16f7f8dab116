import json
import shutil

import numpy as np
import pytest
import tokenizers

from plait.errors import InputError
from plait.pipelines.data import hub
from plait.pipelines.data.readers.built_in import BUILT_IN
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.load import LoadTokenizer
from tests.pipelines.steps import BERT, GPT2, SMOL, jsonl, rows

PROSE = BUILT_IN["python-docs"]()[:20_000]
AWKWARD = ["Héllo,  WORLD!\n", " 👩‍🎨 中文\ttab", "don't [SEP] <|endoftext|> 12345"]


def test_shakespeare_has_65_characters(steps, real_data):
    data = steps.load(str(real_data / "tinyshakespeare.txt"), validation_fraction=0.1)
    tokens = steps.encode(data, steps.train(data, "char"))
    assert tokens.type.vocab == 65
    assert tokens.type.splits == {"train": 1_003_854, "validation": 111_540}
    text = (real_data / "tinyshakespeare.txt").read_text()
    _, expected = np.unique(list(text), return_inverse=True)
    np.testing.assert_array_equal(np.load(tokens.path / "train.npy"), expected[:1_003_854])


def test_byte_ids_are_the_bytes(steps):
    text = "".join(map(chr, range(1, 0x800))).replace("\r", "") + "👩‍🎨"
    data = steps.read("a.txt", text)
    tokens = steps.encode(data, steps.train(data, "byte"))
    assert tokens.type.vocab == 256
    assert bytes(np.load(tokens.path / "train.npy").tolist()) == text.encode()


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_documents_and_rows_round_trip(steps, kind):
    text = "👩‍🎨 é\n\n  x\t" * 5000
    data = steps.read("a.txt", text)
    tokenizer = steps.train(data, kind)
    back = steps.run(
        "tokenizer.decode", {}, tokenizer=tokenizer, data=steps.encode(data, tokenizer)
    )
    assert (back.path / "train.txt").read_bytes() == text.encode()

    data = steps.read("a.jsonl", jsonl(*({"text": text} for text in AWKWARD[:2])))
    tokenizer = steps.train(data, kind)
    back = steps.run(
        "tokenizer.decode", {}, tokenizer=tokenizer, data=steps.encode(data, tokenizer)
    )
    assert rows(back) == rows(data)


def test_training_twice_on_tied_counts_gives_one_vocabulary(steps):
    words = " ".join(a + b + c for a in "abcd" for b in "efgh" for c in "ijkl")
    data = steps.read("a.txt", words)
    made = [steps.train(data, "bpe", vocab_size=280) for _ in range(5)]
    assert len({(m.type, (m.path / "tokenizer.json").read_bytes()) for m in made}) == 1
    assert made[0].type.vocab == 280


def test_equal_sizes_with_other_contents_are_told_apart(steps):
    ours, theirs = steps.read("a.txt", "abc"), steps.read("b.txt", "abd")
    tokenizer, other = steps.train(ours, "char"), steps.train(theirs, "char")
    tokens = steps.encode(ours, tokenizer)
    assert tokenizer.type.vocab == other.type.vocab
    assert tokens.type.tokenizer == tokenizer.type.digest != other.type.digest
    with pytest.raises(InputError, match="another tokenizer"):
        steps.run("tokenizer.decode", {}, tokenizer=other, data=tokens)


def test_nothing_is_fitted_to_held_out_text(steps):
    data = steps.read("a.txt", "hello " * 90 + "zyzzy " * 10, validation_fraction=0.1)
    vocab = Codec.open(steps.train(data, "bpe").path).pipeline.get_vocab()
    assert "Ġhello" in vocab
    assert not [token for token in vocab if "z" in token and len(token) > 1]


def test_an_unseen_character_is_refused_or_counted_but_never_dropped(steps):
    data = steps.read("a.txt", "abab" * 4 + "aéb!", validation_fraction=0.2)
    with pytest.raises(InputError, match=r"no token for 'é' \(U\+00E9\)"):
        steps.encode(data, steps.train(data, "char"))
    tokens = steps.encode(data, steps.train(data, "char", unknown=True))
    assert np.load(tokens.path / "validation.npy").tolist() == [0, 2, 1, 2]
    assert "validation: 2 token(s) are the unknown token" in steps.notes


def test_a_loaded_tokenizer_drops_nothing_either(steps, tmp_path):
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(tmp_path / "mine.json"))
    tokenizer = steps.run("tokenizer.load", {"source": str(tmp_path / "mine.json")})
    with pytest.raises(InputError, match="no token for 'b'"):
        steps.encode(steps.read("a.txt", "aaba"), tokenizer)


def test_bpe_samples_evenly_and_says_so(steps):
    data = steps.read("a.txt", "first\n" * 40_000 + "final\n" * 40_000)
    tokenizer = steps.train(data, "bpe", sample_bytes=60_000)
    assert {"first", "final"} <= Codec.open(tokenizer.path).pipeline.get_vocab().keys()
    assert "about 60,000 of the 480,000 bytes" in steps.notes


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        *((name, None) for name in (GPT2, SMOL, BERT)),
        *((name, "tokenizer.json") for name in (GPT2, SMOL, "FacebookAI/roberta-base")),
    ],
)
@pytest.mark.long
def test_hub_tokenizers_agree_with_transformers(steps, pretrained, tmp_path, name, hidden):
    from transformers import AutoTokenizer

    tokenizer, repository = pretrained(name), hub.resolve(name)
    wanted = {"config.json", "tokenizer_config.json", "tokenizer.json"}
    folder = tmp_path / "copy"
    folder.mkdir()
    for file in (wanted | {"vocab.txt", "vocab.json", "merges.txt"}) - {hidden}:
        if file in repository.files:
            shutil.copy(repository.fetch(file), folder / file)
    if hidden:
        tokenizer = steps.run("tokenizer.load", {"source": str(folder)})
    oracle, texts = AutoTokenizer.from_pretrained(folder), [*AWKWARD, PROSE[:1000]]
    encoded = steps.run("tokenizer.encode", {"texts": texts}, tokenizer=tokenizer)
    assert [row["tokens"] for row in rows(encoded, "validation")] == oracle(texts)["input_ids"]
    codec = Codec.open(tokenizer.path)
    assert tokenizer.type.vocab == len(oracle)
    assert (codec.special("eos"), codec.special("pad")) == (
        oracle.eos_token_id,
        oracle.pad_token_id,
    )


def test_a_hub_tokenizer_is_pinned_to_a_commit(pretrained):
    pretrained(GPT2)
    name, commit = LoadTokenizer(source=GPT2).identity({})["source"].split("@")
    assert (name, len(commit)) == (GPT2, 40)


def test_a_saved_tokenizer_loads_as_itself_and_its_files_are_its_identity(steps):
    trained = steps.train(steps.read("a.txt", PROSE), "bpe", vocab_size=300)
    step = LoadTokenizer(source=str(trained.path))
    assert steps.run("tokenizer.load", step.model_dump()).type == trained.type
    before = step.identity({})
    (trained.path / "chat_template.jinja").write_text("{{ messages }}")
    assert step.identity({}) != before
    assert steps.run("tokenizer.load", step.model_dump()).type.chat


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"spiece.model": ""}, "has no tokenizer.json"),
        ({"tokenizer.json": "{}"}, "not a tokenizer"),
        ({"vocab.txt": "a\nb\n"}, r"it has no \[SEP\]"),
        ({"vocab.txt": "a", "config.json": json.dumps({"model_type": "esm"})}, "how esm splits"),
    ],
)
def test_what_is_not_a_tokenizer_is_refused(steps, tmp_path, contents, message):
    for name, text in contents.items():
        steps.file(f"model/{name}", text)
    with pytest.raises(InputError, match=message):
        steps.run("tokenizer.load", {"source": str(tmp_path / "model")})


def test_listed_ids_are_decoded(steps):
    tokenizer = steps.train(steps.read("a.txt", "ab"), "byte")
    for ids, expected in [([104, 105], ["hi"]), ([[104], [195, 169]], ["h", "é"])]:
        decoded = steps.run("tokenizer.decode", {"ids": ids}, tokenizer=tokenizer)
        assert [row["text"] for row in rows(decoded, "validation")] == expected
    with pytest.raises(InputError, match="no token has the id 256"):
        steps.run("tokenizer.decode", {"ids": [256]}, tokenizer=tokenizer)
