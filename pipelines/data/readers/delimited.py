"""CSV and TSV: finds the table in a file as people save it. The `csv` module parses it.

Arrow's CSV parser is not strict enough: it accepts a file that is cut off inside a quote, drops the
quotes of `"Great" acting`, and does not tell which line a row is on.
"""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

from plait.errors import InputError
from plait.pipelines.data.readers.batch import Batch, batched
from plait.pipelines.data.readers.remote import DataFile
from plait.pipelines.data.readers.rows import ROLES, Reading, every_column, fold, pick
from plait.pipelines.data.readers.text import ROW_LIMIT, read_lines

_SAMPLE_LINES = 300
_TITLE_LINES = 30
_NUMERIC = re.compile(r"\s*[-+]?\.?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_USUAL_NAMES = {*ROLES, "labels", "sentence", "class", "target", "category", "sentiment"}
_ENCLOSED = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?![^\t\n])')
_PROSE = ("text", "prompt", "response")


class Record(NamedTuple):
    """A row as `csv` parsed it, with the lines that it spans and the number of the first."""

    line: int
    cells: list[str]
    lines: list[str]
    quotes_kept: bool

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Syntax:
    """How a file's cells are set apart."""

    file: DataFile
    delimiter: str
    quotes: bool | None
    spaced: bool = False
    """Whether a space follows every delimiter, and so is no part of the next cell."""

    def records(self, lines: Iterator[str], number: int = 1) -> Iterator[Record]:
        ahead: deque[str] = deque()
        taken: list[str] = []
        quotes = self.quotes

        def source() -> Iterator[str]:
            while line := ahead.popleft() if ahead else next(lines, ""):
                taken.append(line)
                yield line

        while line := ahead.popleft() if ahead else next(lines, ""):
            if '"' in line and quotes is None and self.delimiter.isspace():
                ahead.extend(islice(lines, _SAMPLE_LINES))
                is_a_word = '"' in line.split(self.delimiter)[:-1] or line == '"\n'  # As in CoNLL.
                quotes = not is_a_word and (
                    self.delimiter != "\t" or _quoted_by_writer([line, *ahead], at_top=number <= 2)
                )
            taken[:], as_text = [line], quotes is False
            try:
                cells = self._parse(chain([line], source()), quotes=not as_text)
            except csv.Error as error:
                if "expected after" not in str(error):
                    raise InputError(
                        "a quote opens in this row and never closes",
                        place=f"{self.file}:{number}",
                        hint="the file may be cut off; if quotes are text, set data.quotes=false",
                    ) from error
                closing = rf'(?<!")((?:"")*") +(?={re.escape(self.delimiter)}|$)'
                if (tidied := re.sub(closing, r"\1", taken[-1])) != taken[-1]:
                    ahead.extendleft(reversed([*taken[:-1], tidied]))
                    continue
                # Text follows the closing quote, so the quotes of this line enclose no cell.
                ahead.extendleft(reversed(taken[1:]))
                del taken[1:]
                cells, as_text = self._parse([line], quotes=False), True
            kept = as_text and any(cell.startswith('"') for cell in cells)
            yield Record(number, cells, taken[:], kept)
            number += len(taken)

    def opening(self, sample: Sequence[str]) -> list[Record]:
        """The records of the first lines that are not blank. The last may be cut off."""
        records: list[Record] = []
        with suppress(InputError):
            records.extend(filter(lambda record: record.filled, self.records(iter(sample))))
        return records

    def _parse(self, lines: Iterable[str], *, quotes: bool) -> list[str]:
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar='"' if quotes else None,
            skipinitialspace=self.spaced,
            strict=True,
        )
        return next(reader)


def _quoted_by_writer(lines: list[str], *, at_top: bool) -> bool:
    """Spreadsheets quote cells between tabs, but most programs write them as they are.

    `lines` start with the first that has a quote.
    """
    text = "".join(lines)
    inside, outside = "".join(_ENCLOSED.findall(text)), _ENCLOSED.sub("\0", text)
    if not inside:
        return "\0" in outside or "\n" not in text  # Empty cells, or a last line that is cut off.
    if '"' in outside.rpartition("\0")[0]:
        return '""' in inside
    rows = [row for row in outside.split("\n") if row.strip()]
    always = (at_top or len(rows) > 1) and all("\0" in row or '"' in row for row in rows)
    needed = any(mark in inside for mark in '"\t\n') or ("," in inside and "," not in outside)
    return always or needed


def read_delimited(file: DataFile, reading: Reading, usual_delimiter: str) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    return batched(_rows(file, reading, usual_delimiter), f"{file}:", typed=False)


def _rows(file: DataFile, reading: Reading, usual: str) -> Iterator[tuple[int, dict[str, str]]]:
    lines = read_lines(file, reading.dialect.encoding)
    sample, start = list(islice(lines, _SAMPLE_LINES)), 1
    delimiter = reading.dialect.delimiter
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\W*', sample[0], re.IGNORECASE)):
        delimiter, sample, start = delimiter or declared[1], sample[1:], 2  # Excel's own line.
    syntax = _find_syntax(file, sample, reading, delimiter, usual)
    records = syntax.records(chain(sample, lines), start)
    remarks: dict[str, list[int]] = {}

    def remark(text: str, record: Record) -> None:
        remarks.setdefault(text, [0, record.line])[0] += 1

    def filled() -> Iterator[Record]:
        for record in records:
            if any(map(str.strip, record.cells)):
                yield record
            else:
                remark("skipped {} blank line(s)", record)

    if not (opening := list(islice(filled(), _SAMPLE_LINES))):
        return
    first, has_header = _find_start(file, opening, reading)
    names = first.cells if has_header else [str(index) for index in range(len(first.cells))]
    while not names[-1].strip():
        names = names[:-1]
    width, chosen = len(names), pick(reading.wanted, names, f"{file}:{first.line}")
    # A spreadsheet that was given a text with bare commas saves its pieces under no heading.
    spilled = sum(any(map(str.strip, record.cells[width:])) for record in opening)
    may_spill = width - 1 in map(chosen.get, _PROSE) and spilled < len(opening) / 2
    may_end_empty = width > 2 or any(not record.cells[-1] for record in opening)
    if reading.verbatim:
        chosen = every_column(names, f"{file}:{first.line}")

    for record in chain(opening, filled()):
        cells = record.cells
        if record.line < first.line:
            remark("skipped {} line(s) above the table", record)
            continue
        if has_header and [cells[0].lstrip("\ufeff"), *cells[1:]] == first.cells:
            if record.line > first.line:
                remark("skipped {} repeat(s) of the header", record)
            continue
        if len(record.lines) > 1 and reading.dialect.quotes is None:
            _refuse_swallowed_rows(record, width, syntax, may_end_empty=may_end_empty)
            if width == 1:
                remark("{} row(s) run on over several lines inside quotes", record)
        if record.quotes_kept and reading.dialect.quotes is None:
            remark("kept the quotes of {} row(s) as text (see data.quotes)", record)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            if not (may_spill and width < len(cells) <= len(first.cells)):
                raise InputError(
                    f"the row has {len(cells)} cell(s), but the table has {width} column(s)",
                    place=f"{file}:{record.line}",
                    hint=f"put double quotes round a cell that holds {syntax.delimiter!r} or a "
                    "line break, and double any quote inside it",
                )
            text = syntax.delimiter.join(cells[width - 1 :]).rstrip(syntax.delimiter)
            cells = [*cells[: width - 1], text]
            remark("joined the text of {} row(s) that spill into unnamed columns", record)
        yield record.line, {name: cells[index] for name, index in chosen.items()}
    for text, (count, line) in remarks.items():
        reading.note(f"{file}: {text.format(count)}, from line {line}")


def _names(reading: Reading) -> set[str]:
    return {fold(selector) for selector in reading.wanted.values() if isinstance(selector, str)}


def _header(records: Sequence[Record], names: set[str]) -> tuple[int, Record | None]:
    """How many of `names` the first record that has most of them has, and that record."""
    counts = [(len(names & set(map(fold, r.cells))), r) for r in records[:_TITLE_LINES]]
    return max((pair for pair in counts if pair[0]), key=lambda pair: pair[0], default=(0, None))


def _usual_width(records: Sequence[Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _find_syntax(
    file: DataFile, sample: list[str], reading: Reading, delimiter: str | None, usual: str
) -> Syntax:
    bare = re.sub(r'"[^"]*"|\n', " ", "".join(sample))
    names = _names(reading) if reading.wanted else _USUAL_NAMES

    def evidence(syntax: Syntax) -> tuple[int, float, bool, bool]:
        records = syntax.opening(sample)
        named, header = _header(records, names)
        width = len(header.cells) if header else _usual_width(records)
        share = sum(len(r.cells) == width > 1 for r in records) / max(1, len(records))
        if usual == "\t" != syntax.delimiter and not named and set(reading.wanted.values()) <= {0}:
            share = 0  # One column of text, whatever its punctuation.
        # On a tie the comma loses, since it also turns up in prose and in decimals.
        return named, share, syntax.delimiter == usual and not share, syntax.delimiter != ","

    def syntax_of(mark: str) -> Syntax:
        spaced = mark != "\t" and 0 < bare.count(mark) == bare.count(f"{mark} ")
        return Syntax(file, mark, reading.dialect.quotes, spaced)

    return max(map(syntax_of, delimiter or dict.fromkeys([usual, *",\t;|"])), key=evidence)


def _find_start(file: DataFile, opening: list[Record], reading: Reading) -> tuple[Record, bool]:
    """The table's first record, below any title, and whether it is a header."""
    header, names = reading.dialect.header, _names(reading)
    top = opening[:_TITLE_LINES]
    if header is not False and (named := _header(top, names)[1]):
        return named, True
    width = _usual_width(opening)
    headless = header is False or (header is None and bool(reading.wanted) and not names)

    def is_title(record: Record, following: Record) -> bool:
        if width < 2 or record.filled > 1 or not record.cells[0].strip():
            return False
        # Padded to the table's width, it could as well be a row whose other cells are empty.
        return len(record.cells) < width or not headless or following.line > record.line + 1

    first = next((a for a, b in pairwise(top) if not is_title(a, b)), top[-1])
    if header is not None:
        return first, header
    has_numbers = any(_NUMERIC.fullmatch(cell) for cell in first.cells)
    if names and has_numbers:
        raise InputError(
            f"no header row names the column {min(names)!r}",
            place=f"{file}:{first.line}",
            hint="for a file with no header give columns by number: data.text=0 data.label=1",
        )
    if names or not reading.wanted:
        return first, not all(_NUMERIC.fullmatch(cell) for cell in first.cells)
    if _looks_like_header(first, [record for record in opening if record.line > first.line]):
        raise InputError(
            f"columns are given by number, but this row looks like a header: {first.cells[:6]}",
            place=f"{file}:{first.line}",
            hint="give columns by name, or set data.header to true or false",
        )
    return first, False


def _looks_like_header(first: Record, rest: list[Record]) -> bool:
    for index, cell in enumerate(first.cells):
        below = [record.cells[index] for record in rest if index < len(record.cells)]
        over_numbers = below and all(map(_NUMERIC.fullmatch, below))
        odd = fold(cell) in _USUAL_NAMES or (over_numbers and not _NUMERIC.fullmatch(cell))
        if odd and cell not in below:
            return True
    return False


def _refuse_swallowed_rows(
    record: Record, width: int, syntax: Syntax, *, may_end_empty: bool
) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    boundary = re.escape(syntax.delimiter)
    if syntax.delimiter != "\t" and not syntax.spaced:
        # Prose has a space or a line end after its commas, where a row seldom has.
        boundary += "(?! )" if may_end_empty or not record.cells[-1] else r"(?!\s|$)"
    lines = filter(str.strip, record.lines)
    could_be_rows = all(len(re.findall(boundary, line)) >= width - 1 for line in lines)
    if could_be_rows and (width > 1 or record.lines[0] == '"\n'):
        raise InputError(
            f"a quote opens here and closes {len(record.lines) - 1} line(s) later, but each of "
            "those lines could be a row",
            place=f"{syntax.file}:{record.line}",
            hint="set data.quotes=true if it is one cell, or data.quotes=false if quotes are text",
        )
