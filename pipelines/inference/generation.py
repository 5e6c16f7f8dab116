"""From a prompt to a stream of text: framing, sampling, stopping and decoding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from plait.backends.interface import Backend, derive_seed
from plait.errors import InputError
from plait.ops import Value
from plait.ops.catalogue import sampling
from plait.ops.lazy import Weights
from plait.ops.schema import Config
from plait.ops.tracing import trace
from plait.pipelines.inference.decoder import Decoder
from plait.pipelines.inference.kv_cache import LOGITS
from plait.pipelines.models.model import Model
from plait.pipelines.models.saved import Note
from plait.pipelines.models.stops import stop_tokens
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.examples import ends_of
from plait.pipelines.tokenization.replies import Chat

_NEWLINES = ("\n", "Ċ")  # The second is how byte-level vocabularies spell it.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Sampling(Config):
    """How the next token is chosen, and how many are."""

    max_tokens: PositiveInt = 100
    temperature: NonNegativeFloat | None = Field(None, allow_inf_nan=False)
    """0 is greedy. That is the default, unless `top_k` or `top_p` is set, when it is 1."""
    top_k: PositiveInt | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    chat: bool = False
    """Whether the prompt is a user's message, to be put through the chat template."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Sampling:
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError("temperature 0 is greedy, and so takes no top_k or top_p")
        return self

    def choose(self, logits: Value) -> Value:
        usual = 1.0 if self.top_k or self.top_p else 0.0
        temperature = usual if self.temperature is None else self.temperature
        return sampling.top_p(logits, p=self.top_p or 1.0, k=self.top_k, temperature=temperature)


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
    ) -> None:
        self._codec, self._settings, self._note = codec, settings, note
        self._context = model.context
        self._decoder = Decoder(model, weights, backend)
        if obstacle := self._decoder.plan.obstacle:
            note(f"no key-value cache, as {obstacle}: each token recomputes the whole window")
        if model.framing.chat and not settings.chat:
            note(
                "the model was trained on conversations, but chat is off: the prompt is plain text"
            )
        framing = model.framing.model_copy(update={"chat": settings.chat})
        self._chat = Chat(codec, framing) if settings.chat else None
        self._start = ends_of(framing, codec)[0]
        self._stops = stop_tokens(model, codec, chat=settings.chat)
        # An embedding may have spare rows, for which the tokenizer has no text.
        self._choice = trace(
            lambda logits: {"token": settings.choose(logits[0, 0, : codec.vocab])},
            {"logits": self._decoder.plan.graph.outputs[LOGITS].type},
        )
        self._choose = backend.compile(self._choice)

    def stream(self, prompt: str, seed: int = 0) -> Iterator[str]:
        """The text that follows the prompt, in pieces that are whole characters."""
        ids = self.encode(prompt)
        if self._context and len(ids) > self._context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, but the model takes {self._context:,}",
                hint="shorten it",
            )
        text = pieces(self._codec, ids, self.tokens(ids, seed))
        if self._chat and self._chat.end.token is None and self._chat.end.marker:
            return until(self._chat.end.marker, text)
        return text

    def encode(self, prompt: str) -> list[int]:
        """An empty prompt is the start token, or failing that a newline."""
        codec, start = self._codec, self._start
        ids = self._chat.prompt(prompt) if self._chat else codec.encode([prompt])[0]
        if ids := ids if ids[: len(start)] == start else [*start, *ids]:
            return ids
        starts = [codec.special("bos"), *map(codec.pipeline.token_to_id, _NEWLINES)]
        return [next((index for index in starts if index is not None), 0)]

    def tokens(self, prompt: Sequence[int], seed: int = 0) -> Iterator[int]:
        """Up to `max_tokens` ids. An end token stops them, and is not among them."""
        backend, ids = self._decoder.backend, list(prompt)
        for index in range(self._settings.max_tokens):
            if self._context and len(ids) > self._context:
                if self._chat:  # To go on, it would have to forget the question.
                    self._note(f"the reply ends here, as it fills the context of {self._context:,}")
                    return
                del ids[len(self._start)]
            result = self._choose({"logits": self._decoder.logits(ids)}, derive_seed(seed, index))
            backend.verify(self._choice, result.checks)
            ids.append(int(backend.fetch(result.outputs["token"])))
            if ids[-1] in self._stops:
                return
            yield ids[-1]


def until(marker: str, texts: Iterable[str]) -> Iterator[str]:
    """The text before `marker`. What could be its start is held back until that is known."""
    held = ""
    for text in texts:
        held, found, _ = (held + text).partition(marker)
        if found:
            break
        safe = next(at for at in range(len(held) + 1) if marker.startswith(held[at:]))
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held


def pieces(codec: Codec, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """A token's text may depend on those before it, and may be only a part of a character."""
    shown, waiting = list(prompt), list[int]()

    def text() -> str:
        return codec.decode(shown + waiting)[len(codec.decode(shown)) :]

    for token in tokens:
        waiting.append(token)
        if (piece := text()) and not piece.endswith(_UNFINISHED):
            yield piece
            shown, waiting = waiting, []
    if waiting and (piece := text()):
        yield piece
