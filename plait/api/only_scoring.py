"""What `pipeline=evaluate` changes in an experiment that was written to train."""

from __future__ import annotations

from collections.abc import Sequence

from omegaconf import DictConfig, open_dict

from plait.api.choices import choice_of, overridden_keys

_READERS = {"image": "data.images", "audio": "data.audio"}
"""The step for data whose section has that key."""


def apply_evaluate(config: DictConfig, overrides: Sequence[str]) -> None:
    """Hydra merges `data` and the experiment after the pipeline, so its file cannot say this."""
    typed, data = overridden_keys(overrides), config.get("data")
    if not ("pipeline" in typed and choice_of("pipeline") == "evaluate" and data):
        return
    with open_dict(config):
        if "data.validation_fraction" not in typed and not data.get("validation"):
            data.validation_fraction = 1
        for reader in (reader for key, reader in _READERS.items() if key in data):
            config.steps.data.op, config.steps.tokens, config.examples = reader, None, "data"
