"""Roles that are lists: in one cell, as people write them, or spread over several columns."""

from __future__ import annotations

import ast
import io
import json
import re
import tokenize
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError
from plait.pipelines.data.readers.rows import Row, Selector, Selectors

_PART = re.compile(r"(.+)\[\d+\]")
_TRUTHS = {"1": True, "1.0": True, "true": True, "yes": True}
_TRUTHS |= {"0": False, "0.0": False, "false": False, "no": False}
_LIST_PUNCTUATION = {"[", "]", "(", ")", "{", "}", ",", ""}


class Several(dict[str, Any]):
    """The cells of a role that has several columns, under the columns' names."""


def spread(roles: Mapping[str, Selectors]) -> dict[str, Selector]:
    """What `Reading.wanted` takes: each of a role's several columns is `ROLE[N]`."""
    wanted: dict[str, Selector] = {}
    for role, given in roles.items():
        if isinstance(given, tuple):
            wanted |= {f"{role}[{number}]": selector for number, selector in enumerate(given)}
        else:
            wanted[role] = given
    return wanted


def together(row: Row, wanted: Mapping[str, Selector]) -> Row:
    """The row with what `spread` set apart as one `Several` for each role."""
    cells: dict[str, Any] = {}
    for name, cell in row.cells.items():
        if wanted.get(name, name) != name and (part := _PART.fullmatch(name)):
            cells.setdefault(part[1], Several())[str(wanted[name])] = cell
        else:
            cells[name] = cell
    return row._replace(cells=cells)


def items_of(cell: Any, dtype: str) -> list[str] | None:
    """A cell as a list of that type, or None if it is not one."""
    if isinstance(cell, Several):
        cell = _flagged(cell) if dtype == "labels" else list(cell.values())
    elif isinstance(cell, str):
        written = _written_list(cell)
        cell = _separated(cell, dtype) if written is None else written
    elif dtype == "labels" and type(cell) is int:
        cell = [cell]
    # A float is a name only if it is whole, as pandas writes the numbers of classes.
    if not isinstance(cell, list | tuple) or not all(map(_is_name, cell)):
        return None
    items = list(map(str, cell))
    if dtype == "labels" and (twice := [item for item, n in Counter(items).items() if n > 1]):
        raise InputError(
            f"the label {twice[0]!r} is listed twice",
            hint="list the labels that a row has; for a 0 or 1 for each label, give each its own "
            "column, as in data.labels=[spam,rude]",
        )
    return items


def _is_name(item: object) -> bool:
    return type(item) in (str, int) or (isinstance(item, float) and item.is_integer())


def _flagged(cells: Several) -> list[str]:
    truths = {name: _TRUTHS.get(str(cell).strip().lower()) for name, cell in cells.items()}
    for name in (name for name, truth in truths.items() if truth is None):
        raise InputError(
            f"{name} holds {cells[name]!r}; it should be 0 or 1",
            hint="each of the columns in data.labels says whether a row has that label",
        )
    return [name for name, truth in truths.items() if truth]


def _written_list(text: str) -> list[Any] | None:
    """As JSON, Python or NumPy prints one. NumPy leaves out the commas."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "()", "{}"):
        return None
    try:
        return found if isinstance(found := json.loads(text), list) else None
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a backslash that escapes nothing.
            parts = [token.string for token in tokenize.generate_tokens(io.StringIO(text).readline)]
            return [ast.literal_eval(p) for p in parts if p.strip() not in _LIST_PUNCTUATION]
    except (ValueError, SyntaxError, tokenize.TokenError):
        return None


def _separated(text: str, dtype: str) -> list[str] | None:
    if dtype == "texts":  # A text may hold any separator.
        return None
    if dtype != "labels" or re.fullmatch(r"[0-9\s]*", text):
        return text.split()
    # As in `[spam, rude]`, or `{spam,rude}` from PostgreSQL.
    bare = re.sub(r"^\s*[\[{](.*)[\]}]\s*$", r"\1", text, flags=re.DOTALL)
    return [label.strip() for label in re.split("[,;|\n]", bare) if label.strip()]
