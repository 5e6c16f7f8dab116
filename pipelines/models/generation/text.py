"""From a prompt to a stream of text: framing, sampling, stopping and decoding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from plait.backends.interface import Backend, derive_seed
from plait.errors import InputError
from plait.ops import Value
from plait.ops.catalogue import sampling
from plait.ops.graph import Arrays
from plait.ops.schema import Config
from plait.ops.tracing import trace
from plait.pipelines.data.chat import render
from plait.pipelines.data.codec import Codec
from plait.pipelines.models.generation.cache import LOGITS
from plait.pipelines.models.generation.decoder import Decoder
from plait.pipelines.models.model import Model
from plait.pipelines.models.sources import Note

_NEWLINES = ("\n", "Ċ")  # The second is how byte-level vocabularies spell it.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Sampling(Config):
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
        arrays: Arrays,
        codec: Codec,
        backend: Backend,
        settings: Sampling,
        note: Note = lambda text: None,
    ) -> None:
        self._codec, self._settings, self._note, self._context = (
            codec,
            settings,
            note,
            model.context,
        )
        self._decoder = Decoder(model, arrays, backend)
        if obstacle := self._decoder.plan.obstacle:
            note(f"no key-value cache, as {obstacle}: each token recomputes the whole window")
        self._stops = {codec.special("eos"), *(model.lineage.stops if model.lineage else ())}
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
            self._note(
                f"the prompt has {len(ids):,} tokens; the model sees its last {self._context:,}"
            )
        return pieces(self._codec, ids, self.tokens(ids, seed))

    def encode(self, prompt: str) -> list[int]:
        """An empty prompt is the start token, or failing that a newline."""
        codec = self._codec
        if self._settings.chat:
            if not codec.type.chat:
                raise InputError("the tokenizer has no chat template", hint="leave chat off")
            text = render(codec.config, [{"role": "user", "content": prompt}], prompt=True)
            return codec.encode([text])[0]
        if ids := [*codec.frame[0], *codec.encode([prompt])[0]]:
            return ids
        starts = [codec.special("bos"), *map(codec.pipeline.token_to_id, _NEWLINES)]
        return [next((index for index in starts if index is not None), 0)]

    def tokens(self, prompt: Sequence[int], seed: int = 0) -> Iterator[int]:
        """Up to `max_tokens` ids. An end token stops them, and is not among them."""
        backend, ids = self._decoder.backend, list(prompt)
        for index in range(self._settings.max_tokens):
            result = self._choose({"logits": self._decoder.logits(ids)}, derive_seed(seed, index))
            backend.verify(self._choice, result.checks)
            ids.append(int(backend.fetch(result.outputs["token"])))
            if ids[-1] in self._stops:
                return
            yield ids[-1]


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
