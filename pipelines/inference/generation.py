"""From prompts to the texts that follow them, many at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from plait.backends.interface import Backend
from plait.errors import InputError
from plait.ops.lazy import Weights
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.inference.decoder import open_decoder
from plait.pipelines.inference.next_token import LOGITS
from plait.pipelines.inference.prompts import Prompter
from plait.pipelines.inference.sampling import Sampling
from plait.pipelines.inference.streaming import TextStream
from plait.pipelines.models.model import Model
from plait.pipelines.models.saved import Note
from plait.pipelines.models.stops import stop_tokens
from plait.pipelines.tokenization.codec import Codec

Progress = Callable[[int, int], None]

_ROWS_ON_A_CPU, _ROWS = 32, 128
_CACHE_BYTES = 4 * 2**30
"""What a batch's keys and values may take. The device has no say, so that a key has one result."""


@dataclass
class Reply:
    """What follows one prompt, so far."""

    window: list[int]
    """What the model is to be given next."""
    stream: TextStream
    random: np.random.Generator
    """Its own, so that a sample does not depend on the prompts that come with it."""
    tokens: list[int] = field(default_factory=list)
    """An end token is not among them."""
    text: str = ""
    ran_out: bool = False
    """Whether `max_tokens` or the model's context ended it."""


class Writer:
    """Continues prompts. Its graphs are traced, and the weights placed, just once."""

    def __init__(
        self,
        model: Model,
        weights: Weights,
        codec: Codec,
        backend: Backend,
        settings: Sampling,
        note: Note = lambda text: None,
        *,
        batch_size: int | None = None,
        slides: bool = True,
    ) -> None:
        """With `slides`, plain text goes on past the model's context."""
        settings = settings.completed(model)
        self._decoder = open_decoder(model, weights, backend)
        self._backend, self._note, self._batch_size = backend, note, batch_size
        self._context, self._max_tokens = model.context, settings.max_tokens or 0
        self._slides = slides and not settings.chat  # A reply would have to forget the question.
        if obstacle := self._decoder.plan.obstacle:
            note(f"no key-value cache, as {obstacle}: each token recomputes the whole window")
        if model.framing.chat and not settings.chat:
            note(
                "the model was trained on conversations, but chat is off: the prompt is plain text"
            )
        self.prompter = Prompter(model, codec, chat=settings.chat)
        self._stop_texts, chat = list(settings.stop or ()), self.prompter.chat
        if chat and chat.end.token is None and chat.end.marker:
            self._stop_texts.append(chat.end.marker)
        # A special token has no text, so as a stop string it stands for its id.
        named = (i for i, t in codec.added.items() if t.special and t.content in self._stop_texts)
        self._stop_tokens = {*stop_tokens(model, codec, chat=settings.chat), *named}
        self._choice = settings.choice(self._decoder.plan.graph.outputs[LOGITS].type, codec.vocab)
        self._choose = backend.compile(self._choice)

    def encode(self, prompt: str | Conversation) -> list[int]:
        [ids] = self.prompter.encode([self.prompter.text(prompt)])
        if self._context and len(ids) > self._context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, but the model takes {self._context:,}",
                hint="shorten it",
            )
        return ids

    def stream(self, prompt: str, seed: int = 0) -> Iterator[str]:
        """The text that follows the prompt, in pieces that are whole characters."""
        return filter(None, self._run({0: self._reply(self.encode(prompt), seed, 0)}))

    def write(
        self,
        prompts: Sequence[str | Conversation],
        seed: int = 0,
        progress: Progress = lambda done, total: None,
        *,
        first: int = 0,
    ) -> list[str]:
        """The text that follows each prompt. They draw as if `first` others had come before."""
        encoded = [self.encode(prompt) for prompt in prompts]
        return [reply.text for reply in self.replies(encoded, seed, progress, first=first)]

    def replies(
        self,
        prompts: Sequence[list[int]],
        seed: int = 0,
        progress: Progress = lambda done, total: None,
        *,
        first: int = 0,
    ) -> list[Reply]:
        """To prompts that fit the model's context."""
        replies: dict[int, Reply] = {}
        for numbers in self._batches(prompts):
            batch = {n: self._reply(prompts[n], seed, first + n) for n in numbers}
            for _ in self._run(batch):
                pass
            replies |= batch
            progress(len(replies), len(prompts))
        return [replies[number] for number in range(len(prompts))]

    def _reply(self, prompt: list[int], seed: int, number: int) -> Reply:
        stream = TextStream(self.prompter.codec, prompt, self._stop_texts)
        return Reply(list(prompt), stream, np.random.default_rng([seed, number]))

    def _batches(self, prompts: Sequence[list[int]]) -> Iterator[list[int]]:
        """Of like lengths, and the longest first, so that a lack of memory shows at once."""
        order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        start = 0
        while start < len(order):
            longest = len(prompts[order[start]])
            numbers = order[start : start + self._rows_for(longest)]
            if self._slides and self._context and longest + self._max_tokens > self._context + 1:
                # Once a row slides, all rows of its batch are computed anew for every token.
                numbers = [number for number in numbers if len(prompts[number]) == longest]
            yield numbers
            start += len(numbers)

    def _rows_for(self, prompt_length: int) -> int:
        if self._decoder.plan.obstacle:
            return 1
        length = prompt_length + self._max_tokens
        row_bytes = min(length, self._context or length) * self._decoder.plan.bytes_per_token
        most = _ROWS_ON_A_CPU if self._backend.traits.device == "cpu" else _ROWS
        return self._batch_size or max(1, min(most, _CACHE_BYTES // max(1, row_bytes)))

    def _run(self, batch: Mapping[int, Reply]) -> Iterator[str]:
        """Write the replies to their ends, and give each piece of text as it comes."""
        live = dict(batch)
        while live:
            for number, token in self._next_tokens(live).items():
                reply = live[number]
                piece, ended = "", token in self._stop_tokens
                if not ended:
                    piece = self._extend(reply, token)
                if ended or reply.stream.stopped or reply.ran_out:
                    piece += live.pop(number).stream.rest()
                reply.text += piece
                yield piece

    def _next_tokens(self, live: Mapping[int, Reply]) -> dict[int, int]:
        backend = self._backend
        logits = self._decoder.logits({number: reply.window for number, reply in live.items()})
        rows = [live.get(number) for number in self._decoder.rows]
        inputs = {"point": np.array([[reply.random.random() if reply else 0] for reply in rows])}
        if "so_far" in self._choice.inputs:
            windows = [reply.window if reply else [0] for reply in rows]
            length = backend.bucket(max(map(len, windows)))
            inputs["so_far"] = np.array([np.resize(window, length) for window in windows])
        result = self._choose({"logits": logits, **backend.feed(self._choice, inputs)}, 0)
        backend.verify(self._choice, result.checks)
        chosen = zip(self._decoder.rows, backend.fetch(result.outputs["token"]), strict=True)
        return {number: int(token) for number, token in chosen if number in live}

    def _extend(self, reply: Reply, token: int) -> str:
        reply.tokens.append(token)
        reply.window.append(token)
        piece, is_full = reply.stream.add(token), 0 < (self._context or 0) < len(reply.window)
        if reply.stream.stopped:
            return piece
        reply.ran_out = len(reply.tokens) == self._max_tokens
        if is_full and self._slides:
            del reply.window[len(self.prompter.start)]
        elif is_full and not reply.ran_out:
            self._note(f"a reply ends early, as it fills the context of {self._context:,} tokens")
            reply.ran_out = True
        return piece
