"""Keeps credentials out of whatever is shown, logged or stored.

A credential is the password or token in a URI, or the value of an environment variable or config
key whose name says that it is one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
# Hiding a shorter value wherever it occurs would garble ordinary words and numbers.
_SHORTEST = 8

_WORDS = r"password|passwd|secret|credentials?|(?:api|access|secret|private|account)[_-]?key"
_KEY = re.compile(
    rf"(?:.*[_-])?(?:{_WORDS})|(?:.*(?:api|access|auth|bearer|hf|hub|session)[_-])?token", re.I
)
_VARIABLE = re.compile(rf".*(?:{_WORDS}|_KEY|_KEY_ID|TOKEN|_PASS|_PWD)", re.I)
_IN_URI = (
    re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)"),
    re.compile(r"(https?://)([^\s/:@]+)(?=@)"),
    re.compile(rf"([?&;][\w-]{{0,40}}(?:{_WORDS}|token|signature|sig)=)([^\s&;'\"\\]+)", re.I),
)
_learnt: set[str] = set()


def learn(config: Any) -> None:
    """From now on, also hide the credentials that are in `config`."""
    _learnt.update(_credentials_in(config))


def redact(text: str) -> str:
    known = set(_learnt)
    for name, value in dict(os.environ).items():
        known.update([value] if _VARIABLE.fullmatch(name) else _passwords_in(value))
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    for pattern in _IN_URI:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def scrub(data: Any, key: object = "") -> Any:
    """A copy of plain values without their credentials."""
    if isinstance(data, Mapping):
        return {name: scrub(value, name) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [scrub(value, key) for value in data]
    if isinstance(data, str):
        return HIDDEN if _KEY.fullmatch(str(key)) else redact(data)
    return data


def _credentials_in(data: Any, key: object = "") -> Iterator[str]:
    if isinstance(data, Mapping):
        for name, value in data.items():
            yield from _credentials_in(value, name)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _credentials_in(value, key)
    elif isinstance(data, str):
        yield from [data] if _KEY.fullmatch(str(key)) else _passwords_in(data)


def _passwords_in(text: str) -> Iterator[str]:
    for pattern in _IN_URI if "://" in text else ():
        for found in pattern.finditer(text):
            yield from (found[2], unquote(found[2]))
