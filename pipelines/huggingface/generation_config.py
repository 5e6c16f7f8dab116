"""The settings that a model brings for its own generation, in transformers' words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# Those that change the text, each with its value that does not. The rest are ids, or affect speed.
_NEUTRAL: dict[str, Any] = {
    "do_sample": False,
    "top_k": 50,
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty"), 1),
    **dict.fromkeys(("num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_new_tokens", "stop_strings", "top_h", "sequence_bias", "bad_words_ids")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id")),
    **dict.fromkeys(("forced_eos_token_id", "exponential_decay_length_penalty")),
}


def own_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of a generation_config.json. Generating applies each of them, or refuses."""
    return {k: config[k] for k, usual in _NEUTRAL.items() if config.get(k) not in (usual, None, [])}
