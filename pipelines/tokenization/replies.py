"""Where the assistant's replies begin and end in the text that a chat template makes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from plait.errors import InputError
from plait.pipelines.data.conversations import Conversation, Turn, is_scored
from plait.pipelines.data.framing import Framing
from plait.pipelines.tokenization.chat import render
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.coverage import covered
from plait.pipelines.tokenization.literal import MARK, Literal, any_of

_REPLY, _NEXT = f"{MARK}1", f"{MARK}2"


class Segment(NamedTuple):
    """A stretch of a row's text, all of which is scored or none."""

    text: str
    scored: bool


class TurnEnd(NamedTuple):
    """How a template shows that a reply is over."""

    closing: str
    """All that it writes after a reply, if no turn follows."""
    marker: str
    """From the end of a reply through what stops it, which may be the start of the next turn."""
    token: int | None
    """The id that ends the marker, unless it is plain text."""

    @property
    def borrowed(self) -> bool:
        return not self.closing.startswith(self.marker)


class Chat:
    """A tokenizer with the chat template that a framing chooses."""

    def __init__(self, codec: Codec, framing: Framing) -> None:
        template = framing.chat_template or codec.config.get("chat_template")
        if not template:
            raise InputError("the tokenizer has no chat template", hint="leave chat off")
        self._codec, self._config = codec, {**codec.config, "chat_template": template}
        self._eos = codec.config.get("eos_token") or ""
        self.literal = Literal(codec)

    def asking(self, prompt: str | Conversation) -> str:
        """A user's message or a conversation, up to where the reply starts."""
        if isinstance(prompt, str):
            prompt = Conversation([{"role": "user", "content": prompt}], {})
        return render(self._config, Conversation(*map(self.literal.marked, prompt)), prompt=True)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Of texts that the template wrote, in which typed special tokens are marked."""
        return (self.literal if any(MARK in text for text in texts) else self._codec).encode(texts)

    def segments(self, conversation: Conversation) -> list[Segment]:
        """The conversation up to its last scored reply, cut so that just the replies are scored.

        A reply includes the token that ends its turn, so that the model learns to stop. Where the
        text holds `MARK`, it is for `literal` to encode.
        """
        turns, variables = map(self.literal.marked, conversation)
        while not is_scored(turns[-1]):
            turns.pop()
        turns, variables = covered(self._config, Conversation(turns, variables))

        def written(turns: list[Turn], *, prompt: bool = False) -> str:
            return render(self._config, Conversation(turns, variables), prompt=prompt)

        found, done, whole = [], "", written(turns)
        for index, turn in enumerate(turns):
            if not is_scored(turn):
                continue
            if index:
                asked = written(turns[:index], prompt=True)
            else:  # Templates take no empty conversation.
                opened = written([{"role": "assistant", "content": _REPLY}])
                asked = opened.partition(_REPLY)[0].rstrip(" ")
            is_last = index == len(turns) - 1
            answered = (
                self._last(whole) if is_last else self._ended(written(turns[: index + 1]), whole)
            )
            if not (asked.startswith(done) and answered.startswith(asked)):
                raise InputError(
                    "the chat template rewrites earlier text as a conversation grows, so its "
                    "replies cannot be told from the rest",
                    hint="set chat_template on the tokenizer.encode step to one that only appends",
                )
            found += [Segment(asked[len(done) :], False), Segment(answered[len(asked) :], True)]
            done = answered
        return found

    @cached_property
    def end(self) -> TurnEnd:
        """Found by having the template write a short conversation."""
        turns = [*Conversation.exchange("?", _REPLY).turns, {"role": "user", "content": _NEXT}]
        closing = self._after_reply(turns[:2])
        between, follows, _ = self._after_reply(turns).partition(_NEXT)
        if follows and not between.startswith(closing):  # Some close the conversation too.
            closing = closing.removesuffix(self._eos)
        between = between if follows else closing
        for text in (closing, between):
            for tokens in self._markers:
                if found := tokens.search(text):
                    token = self._codec.pipeline.token_to_id(found[0])
                    return TurnEnd(closing, text[: found.end()], token)
        return TurnEnd(closing, closing.rstrip() or between.rstrip(), None)

    @cached_property
    def _markers(self) -> list[re.Pattern[str]]:
        """The tokens that could end a turn: the special ones, and then all that were added."""
        added = [token for token in self._codec.added.values() if token.content.strip()]
        special = [token for token in added if token.special]
        return [re.compile(any_of(token.content for token in kind)) for kind in (special, added)]

    def _after_reply(self, turns: list[Turn]) -> str:
        try:
            return render(self._config, Conversation(turns, {})).partition(_REPLY)[2]
        except InputError:  # It may take only one exchange, or insist on a system prompt.
            return ""

    def _ended(self, answered: str, whole: str) -> str:
        """The text through the end of a reply that other turns follow."""
        if not whole.startswith(answered):
            answered = answered.removesuffix(self._eos)
        if not self.end.borrowed:
            return answered.rstrip()  # What follows the end of a turn is layout.
        reply = answered.removesuffix(self.end.closing)
        if whole.startswith(reply + self.end.marker):
            return reply + self.end.marker
        # A turn that is not the user's, such as a tool's result, has a marker of its own.
        other = re.match(rf"\s*({self._markers[-1].pattern})", whole[len(answered) :])
        return answered + (other[0] if other else "")

    def _last(self, whole: str) -> str:
        closed = self._eos and whole.rstrip().endswith(self._eos)
        if closed or not self.end.borrowed or self.end.token is None:
            return whole.rstrip()
        return whole.removesuffix(self.end.closing) + self.end.marker
