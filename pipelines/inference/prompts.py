"""From prompts to token ids, framed as the model was trained."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import InputError
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.models.model import Model
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.examples import ends_of
from plait.pipelines.tokenization.replies import Chat

_NEWLINES = ("\n", "Ċ")  # The second is how byte-level vocabularies spell it.


class Pair(NamedTuple):
    """The ids of a context, and of a continuation whose likelihood is wanted. Neither is empty."""

    context: list[int]
    continuation: list[int]

    @property
    def inputs(self) -> list[int]:
        """What the model is given."""
        return self.context + self.continuation[:-1]

    def cut_to(self, length: int | None) -> Pair:
        """Without as much of the context's start as keeps `inputs` from fitting."""
        if not length:
            return self
        if len(self.continuation) > length:
            raise InputError(
                f"a continuation has {len(self.continuation):,} tokens, but the model takes "
                f"{length:,}"
            )
        return self._replace(context=self.context[len(self.continuation) - length - 1 :])


def check_prompting(model: Model, chat: bool) -> None:
    if model.tokenizer is None:
        raise InputError("the model has no tokenizer")
    if chat and not (model.tokenizer.chat or model.framing.chat_template):
        raise InputError("chat is set, but the tokenizer has no chat template")


class Prompter:
    """Writes prompts out, through the chat template if `chat` is set, and encodes them."""

    def __init__(self, model: Model, codec: Codec, *, chat: bool = False) -> None:
        framing = model.framing.model_copy(update={"chat": chat})
        self.codec, self.chat = codec, Chat(codec, framing) if chat else None
        self.start = ends_of(framing, codec)[0]
        """The ids that every text begins with."""

    def text(self, prompt: str | Conversation) -> str:
        """Up to where the reply starts. Only with `chat` may it be a conversation."""
        if self.chat:
            return self.chat.asking(prompt)
        assert isinstance(prompt, str)
        return prompt

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """An empty text is the start token, or failing that a newline."""
        return [ids or [self.first_token("bos")] for ids in self.started(texts)]

    def pairs(self, texts: Sequence[tuple[str, str]]) -> list[Pair]:
        """Of contexts and their continuations, as lm-evaluation-harness makes them.

        Spaces that end a context move to the continuation, whose first token usually has them. The
        joined text is encoded, and cut at the context's number of tokens.
        """
        if self.chat:
            texts = [(context, self.chat.literal.marked(rest)) for context, rest in texts]
        distinct = list({context.rstrip(): None for context, _ in texts})
        contexts = dict(zip(distinct, self.started(distinct), strict=True))
        pairs = []
        for (text, rest), whole in zip(texts, self.started(list(map("".join, texts))), strict=True):
            context = contexts[text.rstrip()]
            if not context:
                context = [self.first_token("bos", "eos")]
                whole = whole if whole[:1] == context else context + whole
            if len(whole) <= len(context):
                raise InputError(f"{rest[:40]!r} adds no token to {text[-40:]!r}, so has no score")
            pairs.append(Pair(context, whole[len(context) :]))
        return pairs

    def started(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, after `start`."""
        encoded = (self.chat or self.codec).encode(texts)
        return [
            ids if ids[: len(self.start)] == self.start else self.start + ids for ids in encoded
        ]

    def first_token(self, *roles: str) -> int:
        """To stand for an empty text: a special token of these roles, or else a newline."""
        ids = [*map(self.codec.special, roles), *map(self.codec.pipeline.token_to_id, _NEWLINES)]
        return next((index for index in ids if index is not None), 0)
