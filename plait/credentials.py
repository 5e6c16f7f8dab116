"""Keeps credentials out of whatever is shown, logged or stored.

Once a credential is known, from the environment or a manifest, it is hidden wherever it turns up.
`plait.credential_signs` says how one is told from an ordinary value.
"""

from __future__ import annotations

import html
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from plait import credential_signs as signs

HIDDEN = "***"
# Hiding a shorter value wherever it occurs would garble ordinary words and numbers.
_SHORTEST = 8
_NUMBER = r"[-+]?\d[\d_.e+-]*"
# Keys under these are the names of columns, steps or inputs, and not of settings.
_NAMES_OF_THINGS = ("columns", "steps", "in")


class Credential(NamedTuple):
    """A value to hide, and the key or variable that it was found under."""

    key: str
    value: str
    anywhere: bool
    """If false, it is hidden only beside its key."""


_learnt: set[Credential] = set()


def learn(config: Any) -> None:
    """From now on, also hide the credentials that are in `config`."""
    _learnt.update(_credentials_in(config, "", ""))


def learn_variable(name: str, key: str = "") -> None:
    """Also hide a variable if it looks like a token. With `key`, hide any value beside that."""
    value = os.environ.get(name, "")
    if signs.looks_like_token(value):
        _learnt.add(Credential(name, value, anywhere=True))
    elif key and not signs.is_ordinary(value):
        _learnt.add(Credential(key, value, anywhere=False))


def known_in(text: str) -> list[Credential]:
    """The credentials that `redact` would hide in `text`. Another process can `learn` them."""
    known = [credential for credential in _known() if _pattern(credential).search(text)]
    return [*known, *_evident_in(text)]


def redact(text: str) -> str:
    return _redacted(text, _patterns())


def scrub(data: Any, key: str = "") -> Any:
    """A copy of plain values without their credentials. A reference to one is kept."""
    return _scrubbed(data, key, "", _patterns())


def _patterns() -> tuple[re.Pattern[str], ...]:
    longest_first = sorted(_known(), key=lambda credential: -len(credential.value))
    return (*map(_pattern, longest_first), *signs.IN_TEXT)


def _redacted(text: str, patterns: Sequence[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def _scrubbed(data: Any, key: str, parent: str, patterns: Sequence[re.Pattern[str]]) -> Any:
    if isinstance(data, Mapping):
        inner = _parent_below(data, key, parent)
        return {name: _scrubbed(value, str(name), inner, patterns) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_scrubbed(value, key, parent, patterns) for value in data]
    if _is_named_one(data, key, parent):
        return HIDDEN
    if not isinstance(data, str):
        return data
    name = key.rpartition(".")[2]
    beside = (known.value for known in _learnt if name and known.key == name)
    is_secret = "${" not in data and any(value in data for value in beside)
    return HIDDEN if is_secret else _redacted(data, patterns)


def _credentials_in(data: Any, key: str, parent: str) -> Iterator[Credential]:
    if isinstance(data, Credential):
        yield data
    elif isinstance(data, Mapping):
        inner = _parent_below(data, key, parent)
        for name, value in data.items():
            yield from _credentials_in(value, str(name), inner)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _credentials_in(value, key, parent)
    else:
        if _is_named_one(data, key, parent):
            yield _credential(key, str(data))
            if scheme := signs.AFTER_SCHEME.fullmatch(str(data)):
                yield _credential(key, scheme[1])
        yield from _evident_in(data) if isinstance(data, str) else ()


def _parent_below(mapping: Mapping[Any, Any], key: str, parent: str) -> str:
    """The key that colours a mapping's entries: one like `secrets`, or one like `graph`."""
    if parent == "steps":  # `key` is a step's name.
        return ""
    if parent == "graph" or signs.names_secret(parent):
        return parent
    return "graph" if isinstance(mapping.get("graph"), Mapping) else key


def _is_named_one(value: Any, key: str, parent: str) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return False
    if value in ("", HIDDEN) or signs.is_reference(str(value)) or signs.is_path(str(value)):
        return False
    if parent in _NAMES_OF_THINGS:
        return False
    if parent == "graph":  # In a model, a key such as `token` names a node.
        return signs.names_secret(key) and isinstance(value, str)
    return signs.is_credential(key, value) or (
        signs.names_secret(parent) and not signs.describes_credential(key)
    )


def _credential(key: str, value: str) -> Credential:
    doubtful = key and signs.may_be_word(key, value)
    return Credential(key, value, anywhere=len(value) >= _SHORTEST and not doubtful)


def _evident_in(text: str) -> Iterator[Credential]:
    for pattern in signs.IN_TEXT:
        for found in pattern.finditer(text):
            for value in {found[2], unquote(found[2])} - {HIDDEN}:
                yield _credential("", value)


def _known() -> set[Credential]:
    known = _learnt | _in_environment(tuple(os.environ.items()))
    return {credential for credential in known if credential.anywhere or credential.key}


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> frozenset[Credential]:
    return frozenset(_credentials_in(dict(variables), "", ""))


@lru_cache(maxsize=1024)
def _pattern(credential: Credential) -> re.Pattern[str]:
    """Finds it however it was escaped. Group 1 is what comes before it, and is kept."""
    key, value = credential.key, credential.value
    spellings = {
        *(value, repr(value)[1:-1], json.dumps(value)[1:-1], html.escape(value)),
        *(quote(value), quote(value, safe="")),
        *(value.replace("'", escaped) for escaped in ("\\'", "''", "'\"'\"'")),
    }
    spelt = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    beside_key = rf"""(?i:{re.escape(key)})["']? ?[:=] ?["']?"""
    if re.fullmatch(_NUMBER, value):
        # 1_000 and 1000 are one number, and digits inside a longer number are not this one.
        elsewhere = rf"|(?<![\w.])(?:{spelt})(?!\w|\.\d)" if credential.anywhere else ""
        return re.compile(rf"({beside_key}){_NUMBER}{elsewhere}" if key else f"(){elsewhere[1:]}")
    if credential.anywhere:
        return re.compile(rf"()(?:{spelt})")
    # It may be a part of the key's value, as a password is of a URI, or one of a sweep's values.
    return re.compile(rf"""({beside_key}(?:[^\n"',]|,(?! )){{,200}}?)(?<!\w)(?:{spelt})(?!\w)""")
