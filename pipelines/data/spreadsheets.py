"""Cells for a CSV or TSV file, which a spreadsheet may open."""

from __future__ import annotations

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[-+]([0-9][0-9.,]*|[.,][0-9]+)([eE][-+]?[0-9]+)? *")


def without_formula(text: str) -> str:
    """With an apostrophe in front if a spreadsheet would run it. Quotes do not prevent that."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
