"""How texts are made into a model's input. A model keeps the framing that it was trained with."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from plait.ops.schema import Config


class Framing(Config):
    """The settings of tokenizer.encode that decide each text's ids, with none left open."""

    add_special_tokens: bool = True
    add_bos: bool = False
    add_eos: bool | None = None
    """None is where the task needs one: after a row that is language-modelled."""
    max_length: int | None = None
    truncate: bool = False
    truncate_side: Literal["right", "left"] = "right"
    chat: bool = False
    """Whether texts go through the chat template."""
    chat_template: str | None = None
    """None is the tokenizer's own."""
    pair: bool = Field(False, exclude_if=lambda pair: not pair)
    """Whether a row is two texts. It is stored only then, so other models keep their digests."""
