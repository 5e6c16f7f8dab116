"""Keeps credentials out of whatever is shown, logged or stored.

A credential is the password or token in a URI, or the value of an environment variable or config
key whose name says that it is one, or a token that a manifest reads from the environment.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
# Hiding a shorter value wherever it occurs would garble ordinary words and numbers.
_SHORTEST = 8

_WORDS = r"password|passwd|secret|credentials?|(?:api|access|secret|private|account)[_-]?key"
_KEY = re.compile(
    rf"(?:.*[._-])?(?:{_WORDS})|(?:.*(?:\.|(?:api|access|auth|bearer|hf|hub|session)[_-]))?token",
    re.I,
)
_VARIABLE = re.compile(rf".*(?:{_WORDS}|_KEY|_KEY_ID|TOKEN|_PASS|_PWD)", re.I)
_IN_URI = (
    re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)"),
    re.compile(r"(https?://)([^\s/:@]+)(?=@)"),
    re.compile(rf"([?&;][\w-]{{0,40}}(?:{_WORDS}|token|signature|sig)=)([^\s&;'\"\\]+)", re.I),
)
# In a model's structure, a key such as `token` names a node.
_STRUCTURE = ("graph", "definitions", "inputs", "outputs", "tie", "columns")
_learnt: set[tuple[str, str]] = set()


def learn(config: Any) -> None:
    """From now on, also hide the credentials that are in `config`."""
    _learnt.update(_credentials_in(config))


def learn_variables(names: Iterable[str]) -> None:
    """Also hide those of these variables whose values look like tokens, whatever their names."""
    values = ((name, os.environ.get(name, "")) for name in names)
    _learnt.update(pair for pair in values if _looks_like_token(pair[1]))


def known_in(text: str) -> list[dict[str, str]]:
    """The credentials in `text`, as a config that another process can `learn`."""
    return [{"secret": secret} for _, secret in _known() if secret in text]


def redact(text: str) -> str:
    for key, secret in sorted(_known(), key=lambda pair: -len(pair[1])):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
        elif key and secret:
            beside_key = rf"""({re.escape(key)}["']?[:=] ?["']?){re.escape(secret)}(?!\w)"""
            text = re.sub(beside_key, rf"\1{HIDDEN}", text)
    for pattern in _IN_URI:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def scrub(data: Any, key: str | None = "") -> Any:
    """A copy of plain values without their credentials."""
    if isinstance(data, Mapping):
        return {name: scrub(value, _inner(key, name)) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [scrub(value, key) for value in data]
    if isinstance(data, str):
        return HIDDEN if key and _KEY.fullmatch(key) else redact(data)
    return data


def _known() -> set[tuple[str, str]]:
    return _learnt | _in_environment(tuple(os.environ.items()))


def _looks_like_token(value: str) -> bool:
    """Not a path, a hub name, a number or a run id, which a run's record has need of."""
    ordinary = re.fullmatch(r"[\d.e+-]+|[0-9a-f]{32}", value) or os.path.exists(value)
    return bool(re.fullmatch(r"[^\s/]{16,}", value)) and not ordinary


def _inner(key: str | None, name: object) -> str | None:
    """None from the point on where keys are no longer the names of settings."""
    return None if key is None or name in _STRUCTURE else str(name)


def _credentials_in(data: Any, key: str | None = "") -> Iterator[tuple[str, str]]:
    if isinstance(data, Mapping):
        for name, value in data.items():
            yield from _credentials_in(value, _inner(key, name))
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _credentials_in(value, key)
    elif isinstance(data, str):
        yield from [(key, data)] if key and _KEY.fullmatch(key) else _passwords_in(data)


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> frozenset[tuple[str, str]]:
    named = {(name, value) for name, value in variables if _VARIABLE.fullmatch(name)}
    return frozenset(named).union(*(_passwords_in(value) for _, value in variables))


def _passwords_in(text: str) -> Iterator[tuple[str, str]]:
    for pattern in _IN_URI if "://" in text else ():
        for found in pattern.finditer(text):
            yield from (("", found[2]), ("", unquote(found[2])))
