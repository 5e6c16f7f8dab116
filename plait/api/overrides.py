"""From what people type, or pass from Python, to overrides in Hydra's grammar."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

# Any step takes these, whether or not its pipeline's file has the key.
PLACEMENT = re.compile(r"steps\.([^.=]+)\.(backend|resources)\b")
_GRAMMAR = re.compile(r"""['"{\[]|.*\$\{|(range|choice|interval|glob|sort|shuffle|tag)\(""")
_OTHER_NAMES = {"learning_rate": "lr", "max_steps": "steps", "num_epochs": "epochs"}


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def readable(override: str) -> str:
    """With quotes around a value such as `reviews (1).csv`, which Hydra could not parse."""
    key, equals, value = override.partition("=")
    if not equals or _parses(override):
        return override
    if os.path.exists(value):
        return f"{key}={quoted(value)}"
    is_list = value.startswith("[") and value.endswith("]")
    parts = (value[1:-1] if is_list else value).split(",")
    if any(map(_GRAMMAR.match, parts)):
        return override  # A mistake in the grammar, which Hydra names.
    values = ",".join(part if _parses(f"key={part}") else quoted(part) for part in parts)
    return f"{key}=[{values}]" if is_list else f"{key}={values}"


def with_placements(overrides: Sequence[str]) -> list[str]:
    """A step's backend and resources need no `+`, and its backend's device keeps the name."""
    keys = [override.partition("=")[0].lstrip("+") for override in overrides]
    rewritten = []
    for override, key in zip(overrides, keys, strict=True):
        if found := PLACEMENT.match(key):
            value = override.partition("=")[2]
            is_name = found[2] == "backend" and any(k.startswith(f"{key}.") for k in keys)
            override = f"++{key}{'.name' * (is_name and key == found[0])}={value}"
        rewritten.append(override)
    return rewritten


def from_mapping(settings: Mapping[str, Any], *, sweep: bool, prefix: str = "") -> Iterator[str]:
    """In a sweep, a list, a tuple or a range holds the values to try."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from from_mapping(value, sweep=sweep, prefix=f"{prefix}{key}.")
        elif sweep and isinstance(value, list | tuple | range):
            yield f"{prefix}{key}={','.join(map(_written, value))}"
        else:
            yield f"{prefix}{key}={_written(value)}"


def meant_key(key: str, known: Collection[str]) -> str | None:
    """The key that was probably meant: of the same name in another section, or spelt like it."""
    name = key.rpartition(".")[2]
    name = _OTHER_NAMES.get(name, name)
    namesakes = [each for each in known if each.rpartition(".")[2] == name]
    if namesakes:
        shortest = min(each.count(".") for each in namesakes)
        nearest = [each for each in namesakes if each.count(".") == shortest]
        return difflib.get_close_matches(key, nearest, n=1, cutoff=0)[0]
    return next(iter(difflib.get_close_matches(key, known, n=1, cutoff=0.8)), None)


def _written(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_plain = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII) and _parsed(text) == text
        return text if is_plain else quoted(text)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else str(value)


def _parsed(value: str) -> Any:
    return _parser().parse_override(f"key={value}").value()


def _parses(override: str) -> bool:
    try:
        _parser().parse_override(override)
    except HydraException:
        return False
    return True


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()
