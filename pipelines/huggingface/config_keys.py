"""Every key of a config.json is read, known to be harmless, or refused."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError
from plait.pipelines.huggingface.families.family import Family

_READ_FOR_ALL = (
    "model_type", "architectures", "id2label", "num_labels", "problem_type", "eos_token_id",
)  # fmt: skip
_IN_NO_FAMILY = {
    "quantization_config": None,
    "auto_map": None,
    "pruned_heads": None,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "token_classification_bias": True,
}
_HARMLESS = (
    # Where it came from, and what other programs make of it.
    "_name_or_path", "name_or_path", "_commit_hash", "_from_model_config", "transformers_version",
    "transformers.js_config", "unsloth_version", "unsloth_fixed", "finetuning_task",
    "task_specific_params", "tokenizer_class", "prefix", "sentence_transformers",
    "sbert_ce_default_activation_function",
    # What `id2label` or the tokenizer says too.
    "label2id", "_num_labels", "bos_token_id", "pad_token_id", "sep_token_id", "cls_token_id",
    "unk_token_id", "mask_token_id", "decoder_start_token_id",
    # How transformers runs it, and what else it returns.
    "dtype", "torch_dtype", "use_bfloat16", "torchscript", "tf_legacy_loss", "use_cache",
    "gradient_checkpointing", "chunk_size_feed_forward", "attn_implementation",
    "_attn_implementation", "_attn_implementation_autoset", "experts_implementation",
    "_experts_implementation", "_flash_attn_2_enabled", "return_dict", "output_attentions",
    "output_hidden_states", "output_past",
    # Defaults for transformers' `generate`. Plait's decoding takes its own options.
    "max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups",
    "diversity_penalty", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty",
    "length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids",
    "num_return_sequences", "output_scores", "return_dict_in_generate", "forced_bos_token_id",
    "forced_eos_token_id", "remove_invalid_values", "exponential_decay_length_penalty",
    "suppress_tokens", "begin_suppress_tokens",
)  # fmt: skip
_ROPE_KEYS = ("rope_parameters", "original_max_position_embeddings")
_LIFTED = ("rope_theta", "partial_rotary_factor")


def checked(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The config under the names that `family` reads, once each of its keys is accounted for."""
    usual = {key: value for key, value in config.items() if key not in family.aliases}
    # As in transformers, an alias overrides the name that it stands for.
    usual |= {name: config[alias] for alias, name in family.aliases.items() if alias in config}
    if "rope_scaling" in family.settings:
        usual = _with_flat_rope(usual)

    only = {**_IN_NO_FAMILY, **family.only}
    for name in (name for name in only if name in usual):
        # transformers takes a null for false, so it cannot stand for a switch that is on.
        allowed: tuple[Any, ...] = (True,) if only[name] is True else (None, {}, only[name])
        if any(value not in allowed for value in as_list(usual[name])):
            raise not_implemented(name, usual[name], f"only {json.dumps(only[name])} is")

    read = [key.name for key in (*family.settings.values(), *family.implied)]
    known = {*_READ_FOR_ALL, *read, *only, *_HARMLESS, *family.harmless}
    for name, value in usual.items():
        if name not in known and value is not None:
            raise InputError(
                f"{name}={json.dumps(value)[:80]} is not a key that Plait knows for "
                f"{family.model_type}",
                hint="if it does not change the maths, delete it in a copy of the model's folder",
            )
    return usual


def _with_flat_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 gathers under `rope_parameters` what was once at the top level."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise not_implemented("rope_scaling", rope, "it should be an object")
    lifted = {key: rope[key] for key in _LIFTED if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in lifted}
    # This one goes the other way, and overrides the inner one, as in transformers.
    if scaling and "original_max_position_embeddings" in config:
        scaling["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    rest = {key: value for key, value in config.items() if key not in _ROPE_KEYS}
    return {**rest, **lifted, "rope_scaling": scaling or None}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def not_implemented(name: str, value: object, hint: str) -> InputError:
    return InputError(f"{name}={json.dumps(value)[:80]} is not implemented", hint=hint)
