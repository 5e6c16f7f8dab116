"""Puts Hydra's and OmegaConf's complaints as Plait's, with a place and a way out."""

from __future__ import annotations

import re
from collections.abc import Callable

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from plait.api.overrides import meant_key
from plait.errors import InputError, PlaitError, suggest


def explained(error: Exception, loader: ConfigLoader, known: Callable[[], list[str]]) -> PlaitError:
    """`known` gives the manifest's keys."""
    if isinstance(error.__cause__, PlaitError):
        return error.__cause__
    text = str(error).split("Config search path:")[0].strip()
    if found := re.search(r"Could not override '([^']+)'\.\s+To append", text):
        key, keys = found[1], _keys_beside(error.__cause__)
        hint = suggest(key.rpartition(".")[2], keys) or f"to add a new key, write +{key}=..."
        meant = meant_key(key, known())
        if meant and meant.rpartition(".")[0] != key.rpartition(".")[0]:
            hint = f"did you mean {meant}?"
        return replaces_section(key) or InputError("unknown key", place=key, hint=hint)
    if found := re.search(r"Could not find '(\w+)/([^']+)'", text):
        options = loader.get_group_options(found[1])
        hint = suggest(found[2], options) or f"choose from: {', '.join(options)}"
        return InputError(f"there is no {found[1]} named {found[2]!r}", hint=hint)
    if isinstance(error, OmegaConfBaseException):
        missing = "Missing mandatory value" in text
        cause = "a value is required" if missing else text.splitlines()[0]
        return InputError(cause, place=error.full_key or "")
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return InputError("\n  ".join(filter(None, text.splitlines())) + cause)


def replaces_section(key: str) -> InputError | None:
    if found := re.match(r"steps\.([^.]+)\.base\.(.+)", key):
        hint = f"write +steps.{found[1]}.config.{found[2]}=..."
        return InputError("this would replace the step's whole base", place=key, hint=hint)
    if found := re.match(r"train\.((optimizer|checkpoint)\..+)", key):
        hint = f"set {found[1]}"
        return InputError(f"this would replace all of `{found[2]}`", place=key, hint=hint)
    return None


def _keys_beside(error: BaseException | None) -> list[str]:
    parent = getattr(error, "parent_node", None)
    return [str(key) for key in parent] if isinstance(parent, DictConfig) else []
