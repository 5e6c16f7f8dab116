"""The tokenizer that goes with an export: by default, it frames a text as training did."""

from __future__ import annotations

from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from plait.pipelines.huggingface.heads import head_kind
from plait.pipelines.models.model import Model
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.examples import ends_of
from plait.pipelines.tokenization.replies import Chat

PADDING = "<|padding|>"
_STALE = ("auto_map", "add_bos_token", "add_eos_token", "added_tokens_decoder")
"""Keys with which transformers would set tokenizer.json aside, in whole or in part."""


def exported_codec(model: Model, codec: Codec) -> Codec:
    if head_kind(model) == "tag" and codec.word_start:
        codec = _spacing_words(codec)
    framing, family = model.framing, model.lineage.family if model.lineage else None
    config = {key: value for key, value in codec.config.items() if key not in _STALE}
    # The general class takes tokenizer.json as it is; a family's own may rebuild it.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # GPT-2 would add the embedding of token 0 to every position, for a token type of 0.
    types = ["token_type_ids"] if family == "bert" else []
    config["model_input_names"] = ["input_ids", *types, "attention_mask"]
    config["clean_up_tokenization_spaces"] = False
    if isinstance(splitter := codec.pipeline.pre_tokenizer, pre_tokenizers.ByteLevel):
        config["add_prefix_space"] = splitter.add_prefix_space
    if codec.special("pad") is None and codec.special("eos") is not None:
        config["pad_token"] = config["eos_token"]
    if model.context:
        config["model_max_length"] = model.context
    if head_kind(model):
        config["padding_side"] = "right"
    if head_kind(model) and framing.truncate:
        config |= {"model_max_length": framing.max_length, "truncation_side": framing.truncate_side}
    if template := _template(model, codec):
        config["chat_template"] = template
    return Codec(_framed(model, codec), config)


def with_own_padding(codec: Codec) -> Codec:
    """With a pad token that no row ends in, as it has no other use."""
    pipeline = tokenizers.Tokenizer.from_str(codec.pipeline.to_str())
    pipeline.add_special_tokens([PADDING])
    return Codec(pipeline, {**codec.config, "pad_token": PADDING})


def _spacing_words(codec: Codec) -> Codec:
    """So that `is_split_into_words` gives each word the space in front that it was trained with."""
    pipeline = tokenizers.Tokenizer.from_str(codec.pipeline.to_str())
    splitter = pipeline.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = True
    else:
        pipeline.normalizer = normalizers.Sequence(
            [*filter(None, [pipeline.normalizer]), normalizers.Prepend(" ")]
        )
    return Codec(pipeline, codec.config)


def _template(model: Model, codec: Codec) -> Any:
    """transformers adds nothing to what a template writes, so `add_bos` has to be part of it."""
    framing = model.framing
    template = framing.chat_template or codec.config.get("chat_template")
    if not (template and framing.add_bos):
        return template
    chat = Chat(codec, framing)
    if chat.encode([chat.asking("")])[0][:1] == [codec.special("bos")]:
        return template
    start = "{{ bos_token }}{##}\n"  # The comment eats the newline: the template starts a line.
    if isinstance(template, str):
        return start + template
    return [{**entry, "template": start + entry["template"]} for entry in template]


def _framed(model: Model, codec: Codec) -> tokenizers.Tokenizer:
    """A language model's texts are prompts, so no end token is added to them."""
    framing = model.framing.model_copy(update={"chat": False})
    before, after = ends_of(framing, codec)
    if not head_kind(model):
        after = codec.frame[1] if framing.add_special_tokens else []
    if (before, after) == codec.frame:
        return codec.pipeline
    pipeline = tokenizers.Tokenizer.from_str(codec.pipeline.to_str())
    between, (first, *types, second) = codec.pair_frame
    if not framing.add_special_tokens:
        between = []
    names = {index: f"token{index}" for index in (*before, *between, *after)}
    start, middle, end = ([names[index] for index in ids] for ids in (before, between, after))
    pipeline.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[
            *(f"{piece}:{first}" for piece in (*start, "$A")),
            *(f"{piece}:{type}" for piece, type in zip(middle, types, strict=False)),
            *(f"{piece}:{second}" for piece in ("$B", *end)),
        ],
        special_tokens=[
            {"id": name, "ids": [index], "tokens": [pipeline.id_to_token(index)]}
            for index, name in names.items()
        ],
    )
    return pipeline
