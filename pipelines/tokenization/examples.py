"""From rows of text to rows of tokens: what is added, what is scored, and what is cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, compress, islice, takewhile, zip_longest

import numpy as np

from plait.errors import InputError, located
from plait.ops.types import IGNORED
from plait.pipelines.data.conversations import Conversation, is_scored
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.task import NO_TOKEN, Encoded
from plait.pipelines.data.types import TARGETS, TOKEN_TYPES, TOKENS
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.literal import MARK
from plait.pipelines.tokenization.replies import Chat, Segment

_ANCHORS = "\n0."
"""Characters to encode a text behind, so that it gets no space of its own at the start."""

Tokenize = Callable[[Sequence[str]], list[list[int]]]


def ends_of(framing: Framing, codec: Codec, *, scored: bool = False) -> tuple[list[int], list[int]]:
    """The ids that go before and after each text. A row that is `scored` learns where to end."""
    own = framing.add_special_tokens and not framing.chat  # A template writes its own.
    before, after = codec.frame if own else ([], [])
    if framing.add_bos and (bos := _required(codec, "bos")) not in before:
        before = [bos, *before]
    if framing.chat:  # transformers, for one, stops only at a token.
        by_default = framing.add_special_tokens and Chat(codec, framing).end.token is None
    else:
        by_default = own and scored and not after
    if framing.add_eos or (framing.add_eos is None and by_default):
        eos = _required(codec, "eos") if framing.add_eos else codec.special("eos")
        after = after if eos is None or eos in after else [*after, eos]
    return before, after


def _opening(conversation: Conversation) -> str:
    turns = conversation.turns
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    return f"with {first['content'][:40]!r}"


def _not_empty(tokens: list[int]) -> np.ndarray:
    if not tokens:
        raise InputError(
            "a row's text is empty, and this tokenizer adds no token to classify it by",
            hint="remove rows that have no text",
        )
    return np.array(tokens)


def _required(codec: Codec, role: str) -> int:
    if (index := codec.special(role)) is None:
        raise InputError(f"add_{role} is set, but the tokenizer has no {role}_token")
    return index


class RowEncoder:
    """The `Encoder` that a task is given, for one chunk of rows."""

    def __init__(self, codec: Codec, framing: Framing, labels: tuple[str, ...] = ()) -> None:
        self.codec, self.framing, self.labels = codec, framing, labels
        self.tally: Counter[str] = Counter()
        self.longest = 0
        """The most tokens in a row, before any cut."""

    def inputs(self, texts: Sequence[str | Sequence[str]]) -> list[Encoded]:
        parts = [[text] if isinstance(text, str) else text for text in texts]
        ids = iter(self.codec.encode([text for row in parts for text in row]))
        return [
            {TOKENS: self._single(*own)} if len(own) == 1 else self._pair(*own)
            for own in (list(islice(ids, len(row))) for row in parts)
        ]

    def side_by_side(self, rows: Sequence[Sequence[str]]) -> list[Encoded]:
        ids, found = iter(self.codec.encode([text for row in rows for text in row])), []
        for row in rows:
            cut_before = self.tally["too_long"]
            texts = [self._single(next(ids)) for _ in row]
            self.tally["too_long"] = min(self.tally["too_long"], cut_before + 1)  # It counts rows.
            found.append(np.array(list(zip_longest(*texts, fillvalue=NO_TOKEN))))
        return [{TOKENS: tokens} for tokens in found]

    def words(self, sentences: Sequence[Sequence[str]]) -> list[tuple[np.ndarray, np.ndarray]]:
        before, after = self._ends
        space = self.codec.word_start
        encoded = iter(self.codec.encode([space + word for words in sentences for word in words]))
        rows = []
        for words in sentences:
            pieces = [next(encoded) or self._stand_in(word) for word in words]
            ids = [index for piece in pieces for index in piece]
            starts = [n for i, piece in enumerate(pieces) for n in (i, *[-1] * (len(piece) - 1))]
            kept, gone = self._cut(ids, len(before) + len(ids) + len(after))
            self.tally["cut_targets"] += sum(number >= 0 for number in starts[gone])
            starts = [*[-1] * len(before), *starts[kept], *[-1] * len(after)]
            rows.append((np.array([*before, *ids[kept], *after]), np.array(starts)))
        return rows

    def targets(self, examples: Sequence[str | Conversation]) -> list[Encoded]:
        chat = Chat(self.codec, self.framing) if self.framing.chat else None
        segmented = [self._segments(example, chat) for example in examples]
        # Each segment is encoded behind those before it, as the model will meet it.
        texts = [list(accumulate(segment.text for segment in parts)) for parts in segmented]
        usual = iter(self.codec.encode([t for row in texts if MARK not in row[-1] for t in row]))
        before, after = ends_of(self.framing, self.codec, scored=True)
        rows = []
        for parts, prefixes in zip(segmented, texts, strict=True):
            if chat and MARK in prefixes[-1]:
                ids, scored = self._join(parts, chat.literal.encode(prefixes), chat.literal.encode)
            else:
                ids, scored = self._join(parts, list(islice(usual, len(parts))), self.codec.encode)
            if chat or len(parts) > 2:  # End-of-turn tokens are not text.
                size = self.codec.count_bytes(list(compress(ids, scored)))
            else:
                size = sum(len(part.text.encode()) for part in parts if part.scored)
            rows.append(self._shifted(ids, scored, size, before, after))
        return rows

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        return ends_of(self.framing, self.codec)

    def _single(self, ids: list[int]) -> np.ndarray:
        before, after = self._ends
        kept, _ = self._cut(ids, len(before) + len(ids) + len(after))
        return _not_empty([*before, *ids[kept], *after])

    def _pair(self, first: list[int], second: list[int]) -> Encoded:
        """Too long a pair loses tokens from the longer text first, as in transformers."""
        before, after = self._ends
        between, (first_type, *types, second_type) = self.codec.pair_frame
        if not self.framing.add_special_tokens:
            between, types = [], []
        added, ids = len(before) + len(between) + len(after), first + second
        room = len(ids[self._cut(ids, added + len(ids))[0]])
        shorter = min(len(first), len(second), room // 2)
        sizes = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
        from_left = self.framing.truncate_side == "left"
        first, second = (
            text[len(text) - size :] if from_left else text[:size]
            for text, size in zip((first, second), sizes, strict=True)
        )
        start, end = [*before, *first], [*second, *after]
        return {
            TOKENS: _not_empty([*start, *between, *end]),
            TOKEN_TYPES: np.array([*[first_type] * len(start), *types, *[second_type] * len(end)]),
        }

    def _stand_in(self, word: str) -> list[int]:
        """For a word that the tokenizer drops whole, such as a zero-width space. It has a tag."""
        if self.codec.unknown is None:
            raise InputError(f"the tokenizer has no token for the word {word!r}", hint="remove it")
        return [self.codec.unknown]

    @cached_property
    def _starts(self) -> set[int | None]:
        return {self.codec.special("bos"), *self.codec.frame[0][:1]}

    def _segments(self, example: str | Conversation, chat: Chat | None) -> list[Segment]:
        if isinstance(example, str):
            return [Segment(example, True)]
        with located(f"the conversation {_opening(example)}"):
            try:
                return chat.segments(example) if chat else self._untemplated(example)
            except RecursionError as error:
                raise InputError("it is nested too deeply") from error

    def _untemplated(self, conversation: Conversation) -> list[Segment]:
        """A system prompt is a line of its own, and each exchange ends as a row does."""
        if conversation.variables:
            raise InputError(
                f"it has {next(iter(conversation.variables))}, which only a chat template writes",
                hint="set encode.chat=true",
            )
        endings = {"system": "\n", "assistant": self.codec.config.get("eos_token") or "\n"}
        *earlier, last = conversation.turns
        return [
            *(Segment(t["content"] + endings.get(t["role"], ""), is_scored(t)) for t in earlier),
            Segment(last["content"], True),
        ]

    def _join(
        self, parts: Sequence[Segment], prefixes: Sequence[list[int]], encode: Tokenize
    ) -> tuple[list[int], list[bool]]:
        ids: list[int] = []
        scored: list[bool] = []
        for part, before, after in zip(parts, [[], *prefixes], prefixes, strict=False):
            new: list[int] | None = after[len(before) :]
            if after[: len(before)] != before:
                # A token must not straddle the boundary: the model is given the prompt's own ids.
                new = self._continuation(part.text, before, after, encode)
            if new is None:  # The text cannot be split there: the token goes with the later part.
                pairs = zip(ids, after, strict=False)
                shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
                ids, scored, new = ids[:shared], scored[:shared], after[shared:]
            ids += new
            scored += [part.scored] * len(new)
        return ids, scored

    def _continuation(
        self, text: str, before: list[int], whole: list[int], encode: Tokenize
    ) -> list[int] | None:
        """Ids for `text` that, behind `before`, spell what `whole` does."""
        decode = partial(self.codec.decode, skip_special_tokens=False)
        for anchor in ("", *filter(self.codec.knows, _ANCHORS)):
            start, ids = encode([anchor, anchor + text])
            new = ids[len(start) :]
            if ids[: len(start)] == start and decode(before + new) == decode(whole):
                return new
        return None

    def _shifted(
        self, ids: list[int], scored: list[bool], size: int, before: list[int], after: list[int]
    ) -> Encoded:
        """Each token with the next as its target. `size` is the bytes of the scored text."""
        if not before and not any(scored[:1]):
            before = [index for index in ids[:1] if index in self._starts]  # To outlast a cut.
        if before and ids[: len(before)] == before:
            ids, scored = ids[len(before) :], scored[len(before) :]
        if after and ids[-len(after) :] == after:
            after = []
        # The end token is a target like any other, and is cut like any other.
        length = len(before) + len(ids) + len(after) - 1
        kept, gone = self._cut(ids, length)
        ids, scored = ids + after, scored + [True] * len(after)
        was_cut, lost = bool(ids[gone]), list(compress(ids[gone], scored[gone]))
        self.tally["cut_targets"] += len(lost)
        ids, scored = before + ids[kept], [False] * len(before) + scored[kept]
        if not any(scored[1:]):
            self.tally["cut_to_nothing" if was_cut else "empty"] += 1
            return None
        # Nothing predicts the first token, so its bytes are not scored.
        size -= self.codec.count_bytes(lost) + self.codec.count_bytes(ids[: scored[0]])
        self.tally["bytes"] += max(0, size)
        return {TOKENS: np.array(ids[:-1]), TARGETS: np.where(scored[1:], ids[1:], IGNORED)}

    def _cut(self, ids: list[int], length: int) -> tuple[slice, slice]:
        """What is kept and what is lost of a text whose row would have `length` tokens."""
        if self.codec.unknown is not None:
            self.tally["unknown"] += ids.count(self.codec.unknown)
        self.longest = max(self.longest, length)
        excess = length - (self.framing.max_length or length)
        if excess <= 0:
            return slice(None), slice(0)
        self.tally.update(too_long=1, cut_tokens=excess)
        if self.framing.truncate_side == "left":
            return slice(excess, None), slice(excess)
        return slice(-excess), slice(-excess, None)
