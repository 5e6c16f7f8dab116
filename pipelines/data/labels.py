"""Which class each row's label names, and the labels that cannot be classes."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from plait.errors import InputError, suggest
from plait.pipelines.data.readers.cells import REAL, text_of, wrong_cell
from plait.pipelines.data.readers.rows import Row, fold, natural

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_NEVER_A_CLASS = {"nan", "null", "n/a", "#n/a", "<na>", "\\n"}
_MISSING_NUMBER = {"na", "n.a.", "none", "nil", "missing", "unknown", "?", "-", "--", ".", "inf"}
_LISTED = re.compile(r"\[.*\]|[({].*,.*[)}]", re.DOTALL)
_MOST_GRADES = 12  # Half stars from 0 to 5 are classes. A finer scale is a measurement.
_FEW_CLASSES = 20
_AS_LABELS = "give the column as data.labels"
_IF_THEY_ARE = "if these are the classes, list them in data.classes"


def class_name(label: str) -> str:
    """Without the spaces around it, and for a whole number without its `.0`."""
    label = label.strip()
    whole = _WHOLE.fullmatch(label)
    return str(int(whole[1])) if whole else label


class Labels:
    """Learns the classes from rows, unless `declared` or the source lists them."""

    def __init__(self, declared: Sequence[str | float] | None, decimal: str) -> None:
        self._decimal = decimal
        self._declared: dict[str, str] = {}
        """The class for each way to write one."""
        self._order: tuple[str, ...] = ()
        self._numbered: dict[str, str] = {}
        self._are_listed = False
        self._counts: Counter[str] = Counter()
        self._places: dict[str, str] = {}
        self._declare([c if isinstance(c, str) else json.dumps(c) for c in declared or ()])
        if len(set(self._order)) < len(self._order):
            raise InputError("data.classes lists a label twice")

    def see(self, row: Row) -> str:
        self._take_classes(row)
        return self._counted(self.of(row), row)

    def see_list(self, row: Row, listed: Sequence[str]) -> list[str]:
        """For a row's tags, or its several labels."""
        self._take_classes(row)
        self._are_listed = True
        return [self._counted(label, row) for label in self.of_list(row, listed)]

    def of(self, row: Row) -> str:
        return self._class_of(_written(row), row)

    def of_list(self, row: Row, listed: Sequence[str]) -> list[str]:
        """Where the classes are declared and are no numbers, a number counts them from 0."""
        if not all(map(str.strip, listed)):
            raise InputError("one of the row's labels is empty", place=row.place)
        return [self._class_of(self._numbered.get(self._plain(n), n), row) for n in listed]

    def _class_of(self, written: str, row: Row) -> str:
        plain = self._plain(written)
        if not self._order:
            return plain
        for spelling in (written, written.strip(), plain):
            if spelling in self._declared:
                return self._declared[spelling]
        raise InputError(
            f"the label {written!r} is not in data.classes",
            place=row.place,
            hint=suggest(written, self._order),
        )

    def _take_classes(self, row: Row) -> None:
        if row.classes and not self._order:
            self._declare(row.classes)

    def _counted(self, label: str, row: Row) -> str:
        self._counts[label] += 1
        self._places.setdefault(label, row.place)
        return label

    def classes(self) -> tuple[str, ...]:
        """As declared, or else all that occur, with numbers in order."""
        if self._order:
            return self._order
        if all(map(REAL.fullmatch, self._counts)):
            return tuple(sorted(self._counts, key=lambda label: (float(label), label)))
        return tuple(sorted(self._counts, key=natural))

    def check(self, *, complete: bool) -> None:
        """Refuse labels that are no classes. `complete` says that these are all a model's."""
        if self._order:
            return
        self._refuse_missing()
        self._refuse_case()
        if self._are_listed:
            return
        self._refuse_lists()
        if complete:
            self._refuse_measurements()

    def warnings(self) -> Iterator[str]:
        """What is allowed, but more often a mistake."""
        if self._order:
            return
        for alike in self._alike(_value_or_letters)[:10]:
            yield f"the labels {' and '.join(map(repr, alike))} look alike, but are kept apart"

    def _declare(self, classes: Sequence[str]) -> None:
        self._order = tuple(classes)
        self._declared = {self._plain(name): name for name in reversed(classes)}
        self._declared |= {name: name for name in classes}
        if not any(name.isdecimal() for name in self._declared):
            self._numbered = {str(number): name for number, name in enumerate(classes)}

    def _plain(self, label: str) -> str:
        if self._decimal == "," and REAL.fullmatch(dotted := label.strip().replace(",", ".")):
            label = dotted
        return class_name(label)

    def _alike(self, key: Callable[[str], object]) -> list[list[str]]:
        spellings: dict[object, list[str]] = {}
        for label in self._counts:
            spellings.setdefault(key(label), []).append(label)
        return [alike for alike in spellings.values() if len(alike) > 1]

    def _refuse_missing(self) -> None:
        marks = _NEVER_A_CLASS | _MISSING_NUMBER
        real = [label for label in self._counts if label.casefold() not in marks]
        numbers = len(real) > 1 and all(map(_is_number_or_truth, real))
        for label, count in self._counts.items():
            if label.casefold() in (marks if numbers else _NEVER_A_CLASS):
                raise InputError(
                    f"the label {label!r}, in {count:,} row(s), reads as a missing value",
                    place=self._places[label],
                    hint="label those rows or remove them; if it is a class, list the classes in "
                    "data.classes",
                )

    def _refuse_case(self) -> None:
        for first, second, *_ in self._alike(_caseless):
            same_case = len({unicodedata.normalize("NFC", label) for label in (first, second)}) == 1
            raise InputError(
                f"the labels {first!r} and {second!r} differ only in "
                f"{'how their accents are encoded' if same_case else 'letter case'}",
                place=self._places[second],
                hint=f"write them alike; {_IF_THEY_ARE}",
            )

    def _refuse_measurements(self) -> None:
        counts = self._counts
        numbers = [label.replace(",", ".") for label in counts]
        fractions = all(map(REAL.fullmatch, numbers)) and any(float(n) % 1 for n in numbers)
        if fractions and (len(counts) > _MOST_GRADES or counts.total() < 3 * len(counts)):
            what = "scores"
        elif len(counts) > _FEW_CLASSES and counts.total() < 2 * len(counts):
            what = "ids or measurements"
        else:
            return
        raise InputError(
            f"the labels are {what} and not classes: {counts.total():,} rows have "
            f"{len(counts):,} different ones, such as {_some(counts)}",
            place="data.label",
            hint="choose another column, group the values into classes, or predict the number with "
            f"data.target; {_IF_THEY_ARE}",
        )

    def _refuse_lists(self) -> None:
        parts = {label: {p.strip() for p in re.split("[,;|]", label)} for label in self._counts}
        uses = Counter(part for listed in parts.values() for part in listed)
        for label, listed in parts.items():
            # Names have spaces and slashes too, so there each word has to be a label by itself.
            words = set(re.split(r"[\s/+&]+", label))
            if (
                _LISTED.fullmatch(label)
                or (len(listed) > 1 and all(uses[part] > 1 for part in listed))
                or (len(words) > 1 and words <= self._counts.keys())
            ):
                raise InputError(
                    f"labels such as {label!r} are lists of other labels, and a classifier gives "
                    "each row one class",
                    place=self._places[label],
                    hint=f"keep one label a row, or {_AS_LABELS}; {_IF_THEY_ARE}",
                )


def _written(row: Row) -> str:
    cell = row.cells["label"]
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, str) and cell.strip():
        return text_of(row, "label", cell)
    if isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell)):
        return json.dumps(cell)
    hint = "label the row, or remove it"
    if isinstance(cell, list):
        hint = f"keep one label a row, or {_AS_LABELS}"
    raise wrong_cell(row, "label", "the name or number of one class", hint)


def _is_number_or_truth(label: str) -> bool:
    return bool(REAL.fullmatch(label)) or label.casefold() in ("true", "false", "yes", "no")


def _caseless(label: str) -> str:
    return unicodedata.normalize("NFC", label).casefold()


def _value_or_letters(label: str) -> float | str:
    return float(label) if REAL.fullmatch(label) else fold(label).rstrip(".")


def _some(labels: Iterable[str]) -> str:
    return ", ".join(map(repr, list(labels)[:4]))
