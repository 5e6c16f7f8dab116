"""What every reader of tables is asked, and what it gives."""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field, field_validator

from plait.errors import InputError, suggest
from plait.ops.schema import Config

ROLES = ("text", "label", "prompt", "response", "messages")
Format = Literal["text", "lines", "csv", "tsv", "json", "parquet", "arrow", "conll"]
Selector = int | str
Selectors = Selector | tuple[Selector, ...]
"""A role's column, or its several columns."""
Place = TypeVar("Place", int, str)

BESIDE = "beside "
"""Starts the name of a cell that was not asked for, but belongs to the row's conversation."""
MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_CHAT_FIELDS = (
    *("system", "system_prompt", "tools", "functions", "parallel_tool_calls", "documents"),
    *("chat_template_kwargs", "kto_tag", "chosen", *MEDIA),
)
_ALPACA_FIELDS = ("input", "context", "history", *_CHAT_FIELDS)


class Dialect(Config):
    """How files are written. With None, text is UTF-8, and the rest is found from each file."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    header: bool | None = None
    quotes: bool | None = None
    """Whether double quotes enclose cells, or are always part of their text."""
    decimal: Literal[".", ","] = "."

    @field_validator("delimiter", mode="before")
    @classmethod
    def _spelt_out(cls, delimiter: object) -> object:
        return "\t" if delimiter in ("tab", r"\t") else delimiter

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError("unknown encoding") from None


class Span(NamedTuple):
    """A part of a file: bytes of JSON Lines, or row groups of Parquet."""

    start: int
    end: int
    first: int
    """The number of its first line or row."""


@dataclass(frozen=True)
class Reading:
    dialect: Dialect = field(default_factory=Dialect)
    wanted: Mapping[str, Selector] = field(default_factory=dict)
    """The name that each wanted column gets, and its name or number in the file. Empty is all."""
    note: Callable[[str], None] = lambda text: None
    limit: int | None = None
    """The most rows that will be asked for, so that fetching the rest is a waste."""
    file_break: str = ""
    """What goes between the files of a continuous text."""
    span: Span | None = None
    verbatim: bool = False
    """Whether rows have all columns, named as in the file. `wanted` then only finds its header."""


class Row(NamedTuple):
    place: str
    cells: Mapping[str, Any]
    typed: bool = True
    """False where the format has only text, so that `12` may be a number."""
    classes: tuple[str, ...] = ()
    """The labels in the order that the source declares, if it does."""


def fold(name: str) -> str:
    """A column's name without the case, spacing and punctuation that people vary."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def natural(text: str) -> list[tuple[int, str, str]]:
    """A sort key that puts `part2` before `part10`."""
    parts = re.findall(r"([^0-9]*)([0-9]*)", text)
    return [k for word, n in parts for k in ((0, word, ""), (len(n.lstrip("0")), n.lstrip("0"), n))]


def pick(wanted: Mapping[str, Selector], names: Sequence[str], place: str) -> dict[str, int]:
    """The position among `names` of each wanted column."""
    if not wanted:
        kept = [name.strip() or str(index) for index, name in enumerate(names)]
        kept = [fold(name) if fold(name) in ROLES else name for name in kept]
        if len(set(kept)) < len(kept):
            twice = next(name for name in kept if kept.count(name) > 1)
            raise _twice(twice, place)
        return {name: index for index, name in enumerate(kept)}
    are_pairs = is_preference(wanted)
    if are_pairs and wanted.get("prompt") == "prompt" and "prompt" not in map(fold, names):
        wanted = {name: wanted[name] for name in wanted if name != "prompt"}  # The replies have it.
    chosen = {name: _position(name, selector, names, place) for name, selector in wanted.items()}
    return chosen | _beside(chosen, names, place, are_pairs)


def every_column(names: Sequence[str], place: str) -> dict[str, int]:
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"two columns are named {name!r}", place=place, hint="rename one")
    return {name: index for index, name in enumerate(names)}


def is_preference(wanted: Mapping[str, Selector]) -> bool:
    roles = {name.partition("[")[0] for name in wanted}
    return roles >= {"prompt", "chosen", "rejected"} and not roles & {"response", "choices"}


def _beside(
    chosen: Mapping[str, int], names: Sequence[str], place: str, are_pairs: bool
) -> dict[str, int]:
    """The other columns that a conversation's format gives a meaning, unless they are taken."""
    fields: Sequence[str]
    if "messages" in chosen:
        fields, found = _CHAT_FIELDS, {}
    elif "prompt" in chosen and fold(names[chosen["prompt"]]) == "instruction":
        fields, found = _ALPACA_FIELDS, {f"{BESIDE}instruction": chosen["prompt"]}
    elif are_pairs:
        fields, found = _CHAT_FIELDS, {}
    else:
        return {}
    free = {fold(name) for index, name in enumerate(names) if index not in chosen.values()}
    present = (name for name in fields if fold(name) in free)
    return found | {BESIDE + name: _position(name, name, names, place) for name in present}


def _position(name: str, selector: Selector, names: Sequence[str], place: str) -> int:
    key = f"data.{name}"
    if name not in ROLES and name == str(selector):  # A field, or a role of the same name.
        key = "data.fields" if isinstance(selector, int) else f"data.fields or {key}"
    if isinstance(selector, int):
        if 0 <= selector < len(names):
            return selector
        raise InputError(
            f"{key} is column {selector}, but the columns are numbered 0 to {len(names) - 1}",
            place=place,
        )
    found = [index for index, other in enumerate(names) if other == selector] or [
        index for index, other in enumerate(names) if fold(other) == fold(selector)
    ]
    if len(found) > 1:
        raise _twice(selector, place)
    if not found:
        hint = suggest(selector, (other.strip()[:40] for other in names))
        raise InputError(f"no column {selector!r}, which {key} names", place=place, hint=hint)
    return found[0]


def _twice(name: str, place: str) -> InputError:
    return InputError(
        f"two columns are named {name!r}",
        place=place,
        hint="rename one, or choose columns by number and set data.header=true",
    )


def chosen_cells(
    records: Iterable[tuple[Place, Mapping[str, Any]]], wanted: Mapping[str, Selector], origin: str
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """The wanted cells of mappings, at `origin` + place. Numbers count the keys of the first."""
    names: list[str] | None = None
    chosen: dict[str, int] = {}
    for place, record in records:
        if (keys := list(record)) != names:
            names, chosen = keys, pick(wanted, keys, f"{origin}{place}")
            if wanted:
                wanted = {n: keys[chosen[n]] if n in chosen else wanted[n] for n in wanted}
        yield place, {name: record[keys[index]] for name, index in chosen.items()}


def from_records(
    records: Iterable[tuple[str, Mapping[str, Any]]], wanted: Mapping[str, Selector]
) -> Iterator[Row]:
    return (Row(place, cells) for place, cells in chosen_cells(records, wanted, ""))
