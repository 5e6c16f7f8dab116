"""The settings of generation, and the choice of each next token."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from plait.errors import InputError, located
from plait.ops import Value
from plait.ops import tensor as T
from plait.ops.catalogue.sampling import draw
from plait.ops.graph import Graph
from plait.ops.passes import select
from plait.ops.schema import Config, validate
from plait.ops.sizes import Size, symbol
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.pipelines.models.model import Model

_OF_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None}
"""What transformers takes for a model that says `do_sample`, and no more."""
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "repetition_penalty": "repetition_penalty",
}


def with_line_breaks(typed: str) -> str:
    r"""`\n` is one, since a command line has no easy way to write them."""
    return typed.replace(r"\n", "\n")


Typed = Annotated[str, AfterValidator(with_line_breaks)]
ONE_OR_MORE = BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
TypedStops = Annotated[tuple[Annotated[Typed, Field(min_length=1)], ...], ONE_OR_MORE]


class Sampling(Config):
    """How the next token is chosen, and how many are. What is None is as the model has it."""

    max_tokens: PositiveInt | None = None
    """Failing the model's own, 100."""
    temperature: NonNegativeFloat | None = Field(None, allow_inf_nan=False)
    """0 is greedy. Failing the model's own it is that, or 1 if `top_k` or `top_p` is set."""
    top_k: PositiveInt | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: PositiveFloat | None = Field(None, allow_inf_nan=False)
    """Above 1, it makes the tokens that the text already has less likely: arXiv:1909.05858."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], ONE_OR_MORE] | None = None
    """The text ends before the first of these."""
    own_settings: bool = True
    """Whether to read the settings that an imported model has in its generation_config.json."""
    chat: bool = False
    """Whether the prompt is a user's message, to be put through the chat template."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Sampling:
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError("temperature 0 is greedy, and so takes no top_k or top_p")
        return self

    def completed(self, model: Model) -> Sampling:
        """With the model's own settings for those that are not given."""
        own = dict(model.lineage.generation) if model.lineage and self.own_settings else {}
        usual: dict[str, Any] = {"max_tokens": 100}
        usual |= {ours: own.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in own}
        sampling = {name: own.pop(name, default) for name, default in _OF_SAMPLING.items()}
        if own.pop("do_sample", False) and sampling["temperature"] and self.temperature != 0:
            usual |= {name: value or None for name, value in sampling.items()}
        if own:
            raise InputError(
                f"the model's generation_config.json sets {min(own)}, which Plait does not apply",
                hint="to generate without that file's settings, set own_settings=false, or give "
                "`plait generate` --no-own-settings",
            )
        given = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        with located("the model's generation_config.json"):
            return validate(Sampling, usual | given)

    def choice(self, logits: TensorType, vocab: Size) -> Graph:
        """From `logits`, the tokens `so_far` and a `point` from 0 to 1, each row's `token`.

        An embedding may have spare rows, for which the tokenizer has no text, past `vocab`.
        """
        rows, usual = symbol("rows"), 1.0 if self.top_k or self.top_p else 0.0
        temperature = usual if self.temperature is None else self.temperature

        def choose(logits: Value, so_far: Value, point: Value) -> dict[str, Value]:
            logits = self._penalised(T.full_precision(logits[:, 0]), so_far)[:, :vocab]
            return {"token": draw(logits, temperature, self.top_k, self.top_p or 1.0, point)}

        inputs = {
            "logits": TensorType(logits.dtype, (rows, 1, logits.shape[2])),
            "so_far": TensorType("int64", (rows, symbol("length"))),
            "point": TensorType("float32", (rows, 1)),
        }
        return select(trace(choose, inputs), ["token"])

    def _penalised(self, logits: Value, so_far: Value) -> Value:
        if (penalty := self.repetition_penalty or 1) == 1:
            return logits
        counts = T.scatter_add(T.full(logits.shape, 0.0), so_far, T.full(so_far.shape, 1.0))
        return T.where(counts > 0, T.where(logits < 0, logits * penalty, logits / penalty), logits)
