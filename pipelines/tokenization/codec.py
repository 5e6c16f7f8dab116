"""A stored tokenizer, ready to turn text into ids and back."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from plait.errors import InputError
from plait.pipelines.artifacts import digest_json
from plait.pipelines.data.types import TOKENIZER_FILES, Tokenizer

SPECIAL_TOKENS = tuple(f"{r}_token" for r in ("bos", "eos", "pad", "unk", "cls", "sep", "mask"))
NO_SUCH_TOKEN = "<|no such token|>"
"""BPE drops unknown characters if it has no unknown token, but fails if it has a missing one."""


class PairFrame(NamedTuple):
    """How a pipeline joins two texts."""

    between: list[int]
    types: list[int]
    """The token type of the first text, of each token between, and of the second text."""


class Codec:
    """A `tokenizers` pipeline, with the special tokens and chat template that go with it."""

    def __init__(self, pipeline: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
        pipeline.no_padding()
        pipeline.no_truncation()
        self.pipeline, self.config = pipeline, config

    @staticmethod
    def open(folder: Path) -> Codec:
        """Read the `TOKENIZER_FILES` of a tokenizer or model artifact."""
        pipeline, config = (folder / name for name in TOKENIZER_FILES)
        settings = json.loads(config.read_bytes()) if config.exists() else {}
        return Codec(tokenizers.Tokenizer.from_file(str(pipeline)), settings)

    def save(self, folder: Path) -> Tokenizer:
        pipeline, config = (folder / name for name in TOKENIZER_FILES)
        self.pipeline.save(str(pipeline), pretty=False)
        config.write_text(json.dumps(self.config, indent=2, sort_keys=True))
        return self.type

    @cached_property
    def type(self) -> Tokenizer:
        return Tokenizer(
            vocab=self.vocab,
            digest=digest_json(json.loads(self.pipeline.to_str())),
            chat=bool(self.config.get("chat_template")),
        )

    @cached_property
    def vocab(self) -> int:
        return int(max(self.pipeline.get_vocab().values())) + 1

    def special(self, role: str) -> int | None:
        """The id of the "bos", "eos" or "pad" token, if there is one."""
        token = self.config.get(f"{role}_token")
        return self.pipeline.token_to_id(token) if isinstance(token, str) else None

    @cached_property
    def unknown(self) -> int | None:
        """The id that stands in for text that the vocabulary lacks."""
        model = json.loads(self.pipeline.to_str())["model"]
        index = model.get("unk_id", self.pipeline.token_to_id(model.get("unk_token") or ""))
        return None if index is None else int(index)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the pipeline puts before and after every text."""
        middle = tokenizers.Encoding()
        middle.pad(1, pad_id=self.vocab)
        ids = self.pipeline.post_process(middle).ids
        at = ids.index(self.vocab)
        return ids[:at], ids[at + 1 :]

    @cached_property
    def pair_frame(self) -> PairFrame:
        first, second = tokenizers.Encoding(), tokenizers.Encoding()
        first.pad(1, pad_id=self.vocab)
        second.pad(1, pad_id=self.vocab + 1, pad_type_id=1)
        framed = self.pipeline.post_process(first, second)
        start, end = framed.ids.index(self.vocab), framed.ids.index(self.vocab + 1)
        return PairFrame(framed.ids[start + 1 : end], framed.type_ids[start : end + 1])

    @cached_property
    def word_start(self) -> str:
        """What a word needs in front to be encoded as it is inside a text: a space, or nothing."""
        letter = next(filter(self.knows, "ae0A"), " ")
        (ids,) = self.encode([letter]) if self.knows(" ") else [[]]
        return " " if self.decode(ids + ids) == letter * 2 else ""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without the frame. No character is ever dropped as unknown."""
        try:
            encodings = self._strict.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception as error:  # The library raises nothing more exact.
            for character in dict.fromkeys("".join(texts)):
                if not self.knows(character):
                    raise _unknown(character, texts) from error
            raise
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if len(ids) and not 0 <= min(ids) <= max(ids) < self.vocab:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise InputError(f"no token has the id {wrong}; ids run from 0 to {self.vocab - 1}")
        return str(self.pipeline.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def count_bytes(self, ids: Sequence[int]) -> int:
        """The UTF-8 size of the text that `ids` stand for, even if they end inside a character."""
        if isinstance(self.pipeline.decoder, tokenizers.decoders.ByteLevel):
            plain = (i for i in ids if i not in self._special_ids)
            return sum(len(self.pipeline.id_to_token(i) or "") for i in plain)
        return len(self.decode(ids).encode())

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that are matched whole, before the rest of a text is split."""
        return dict(self.pipeline.get_added_tokens_decoder())

    @cached_property
    def _special_ids(self) -> set[int]:
        return {index for index, token in self.added.items() if token.special}

    @cached_property
    def _strict(self) -> tokenizers.Tokenizer:
        model = self.pipeline.model
        if not isinstance(model, tokenizers.models.BPE) or not (
            model.dropout or not model.unk_token
        ):
            return self.pipeline
        strict = tokenizers.Tokenizer.from_str(self.pipeline.to_str())
        strict.model.unk_token = model.unk_token or NO_SUCH_TOKEN
        strict.model.dropout = None
        return strict

    def knows(self, character: str) -> bool:
        try:
            self._strict.encode(character)
        except Exception:
            return False
        return True


def _unknown(character: str, texts: Sequence[str]) -> InputError:
    text = next(text for text in texts if character in text)
    at = text.index(character)
    return InputError(
        f"the tokenizer has no token for {character!r} (U+{ord(character):04X}), in "
        f"{text[max(0, at - 20) : at + 20]!r}",
        hint="remove the character; or, if the tokenizer is trained here, use tokenizer=byte, "
        "tokenizer=bpe or tokenizer.unknown=true",
    )
