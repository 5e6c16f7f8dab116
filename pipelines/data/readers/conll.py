"""CoNLL files: a line for each word, a column for each kind of tag, and a gap after each row."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby

from plait.errors import InputError
from plait.pipelines.data.readers.batch import Batch, batched
from plait.pipelines.data.readers.remote import DataFile
from plait.pipelines.data.readers.rows import Reading, chosen_cells
from plait.pipelines.data.readers.text import read_lines

_CONLL_U = ("id", "words", "lemma", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")
_NO_WORD_OF_ITS_OWN = re.compile(r"[0-9]+[-.][0-9]+")
"""In CoNLL-U, the id of a contraction, whose parts follow, or of a word that was left unsaid."""
_COMMENT = re.compile(r"# *\w[\w .]*=.*|# id\b.*|# new(doc|par)\b.*")

Lines = list[tuple[int, list[str]]]
"""Each word's line number and cells."""


def read_conll(file: DataFile, reading: Reading) -> Iterator[Batch]:
    """A row is a sentence. Its first column is `words` and its last `tags`, but in CoNLL-U."""
    rows = chosen_cells(_rows(file, reading), reading.wanted, f"{file}:")
    return batched(rows, f"{file}:", typed=True)


def _rows(file: DataFile, reading: Reading) -> Iterator[tuple[int, dict[str, list[str]]]]:
    names: list[str] = []
    for lines in _sentences(file, reading):
        names = names or _names(lines[0][1])
        for number, cells in lines:
            if len(cells) != len(names):
                raise InputError(
                    f"the line has {len(cells)} cell(s), but the first word's has {len(names)}",
                    place=f"{file}:{number}",
                    hint="give each word all of its tags; if words hold spaces, put tabs between "
                    "the columns",
                )
        if names[0] == "id":
            lines = [line for line in lines if not _NO_WORD_OF_ITS_OWN.fullmatch(line[1][0])]
        if lines:
            yield lines[0][0], {n: [cells[i] for _, cells in lines] for i, n in enumerate(names)}


def _names(first: list[str]) -> list[str]:
    if len(first) == len(_CONLL_U) and re.fullmatch("1|[01][-.][0-9]+", first[0]):
        return list(_CONLL_U)
    return ["words", *map(str, range(1, len(first) - 1)), "tags"][: len(first)]


def _sentences(file: DataFile, reading: Reading) -> Iterator[Lines]:
    numbered = enumerate(read_lines(file, reading.dialect.encoding), 1)
    for is_blank, group in groupby(numbered, lambda line: not line[1].strip()):
        lines: Lines = []
        for number, line in () if is_blank else group:
            is_comment = not lines and "\t" not in line and _COMMENT.fullmatch(line.strip())
            if not (is_comment or line.startswith("-DOCSTART-")):
                lines.append((number, _cells(line, reading.dialect.delimiter)))
        if lines:
            yield lines


def _cells(line: str, delimiter: str | None) -> list[str]:
    """Only plain spaces set columns apart: a word may hold any other kind."""
    line = line.rstrip(" \t\n")
    if delimiter or "\t" in line:
        return [cell.strip(" ") for cell in line.split(delimiter or "\t")]
    return list(filter(None, line.split(" ")))
