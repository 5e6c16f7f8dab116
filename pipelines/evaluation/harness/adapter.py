"""A Plait model as the harness's `LM`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from plait.backends.interface import Backend
from plait.errors import InputError
from plait.ops.schema import validate
from plait.ops.types import Precision
from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.likelihood import Likelihood, Scored
from plait.pipelines.inference.prompts import Pair, Prompter
from plait.pipelines.inference.sampling import Sampling
from plait.pipelines.models.folder import weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.tokenization.codec import Codec

_WINDOW = 2048
"""The harness's own, for a model that names no context."""


class PlaitLM(LM):
    """It cuts what is too long as the harness's own models do, and says how often."""

    tokenizer_name = "plait"

    def __init__(
        self,
        model: Artifact[Model],
        backend: Backend,
        context: Context,
        usual: Sampling,
        precision: Precision = "fp32",
    ) -> None:
        """`usual` has the settings of generation that no task gives."""
        super().__init__()
        self._model, self._weights, self._backend = model.type, weights_of(model), backend
        self._context, self._usual, self._precision = context, usual, precision
        self._prompter = Prompter(model.type, Codec.open(model.path), chat=usual.chat)
        self._window = model.type.context or _WINDOW

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = self._prompter.pairs([request.args for request in requests])
        self._note_cuts([len(pair.inputs) for pair in pairs], self._window)
        return [(p, greedy) for p, greedy in self._scores([p.cut_to(self._window) for p in pairs])]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        first, texts = self._prompter.first_token("bos", "eos"), [r.args[0] for r in requests]
        windows = [
            [
                Pair(*make_disjoint_window(window))
                for window in get_rolling_token_windows(ids, first, self._window, context_len=1)
            ]
            for ids in self._prompter.started(texts)
        ]
        scores = iter(self._scores([pair for own in windows for pair in own]))
        return [sum(score.log_likelihood for score in islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        texts: dict[int, str] = {}
        for settings, numbers in alike.items():
            prompts = [requests[number].args[0] for number in numbers]
            texts |= zip(numbers, self._write(prompts, json.loads(settings)), strict=True)
        return [texts[number] for number in range(len(requests))]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last turn is the start of the reply."""
        if add_generation_prompt:
            return self._prompter.text(Conversation(chat_history, {}))
        *asked, begun = chat_history
        return self._prompter.text(Conversation(asked, {})) + begun["content"]

    def _scores(self, pairs: Sequence[Pair]) -> list[Scored]:
        engine = Likelihood(self._model, self._weights, self._backend, self._precision)
        return engine(pairs, self._context.progress)

    def _write(self, prompts: Sequence[str], asked: Mapping[str, Any]) -> list[str]:
        settings, context = self._sampling(asked), self._context
        room = self._window - (settings.max_tokens or 0)
        room = room if room > 0 else self._window // 2
        encoded = self._prompter.encode(prompts)
        self._note_cuts(list(map(len, encoded)), room)
        parts = self._model, self._weights, self._prompter.codec, self._backend
        writer = Writer(*parts, settings, context.note, slides=False)
        replies = writer.replies([ids[-room:] for ids in encoded], context.seed, context.progress)
        return [reply.text for reply in replies]

    def _sampling(self, asked: Mapping[str, Any]) -> Sampling:
        given = normalize_gen_kwargs(dict(asked))
        settings = {
            "stop": list(filter(None, given.pop("until"))),
            "max_tokens": given.pop("max_gen_toks"),
            "repetition_penalty": given.pop("repetition_penalty", None),
        }
        drawing = {name: given.pop(name, None) for name in ("temperature", "top_k", "top_p")}
        if given.pop("do_sample") and drawing["temperature"] != 0:
            settings |= {name: value for name, value in drawing.items() if (value or 0) > 0}
            settings.setdefault("temperature", 1.0)
        else:
            settings["temperature"] = 0.0
        if unknown := [name for name, value in given.items() if (name, value) != ("num_beams", 1)]:
            raise InputError(
                f"a task's generation_kwargs set {unknown[0]}, which Plait does not apply"
            )
        return validate(Sampling, self._usual.model_dump() | settings, "generation_kwargs")

    def _note_cuts(self, lengths: Sequence[int], most: int) -> None:
        if cut := sum(length > most for length in lengths):
            self._context.note(
                f"{cut:,} of {len(lengths):,} prompts lose their start, to fit in {most:,} tokens"
            )
