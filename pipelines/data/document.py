"""One continuous text, whose end is held out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.data.parts import Part
from plait.pipelines.data.readers.rows import Reading
from plait.pipelines.data.storage import text_file
from plait.pipelines.data.types import TRAIN, VALIDATION


def check_start(part: Part, reading: Reading, limit: int | None) -> None:
    """Refuse a text that is too short to split, without reading all of it."""
    _characters_held_out(part, sum(map(len, islice(_blocks(part, reading, limit), 2))))


def store_document(
    folder: Path, parts: Sequence[Part], reading: Reading, limit: int | None
) -> dict[str, int | None]:
    """Gives the characters of each split."""
    sizes: dict[str, int | None] = {}
    for part in parts:
        size = sum(map(len, _blocks(part, reading, limit)))
        held_out = _characters_held_out(part, size)
        counts = {TRAIN: size - held_out, VALIDATION: held_out}
        sizes |= {split: counts[split] for split in part.feeds}
        left = counts[TRAIN]
        with ExitStack() as stack:
            paths = {split: text_file(folder, split) for split in part.feeds}
            files = {split: stack.enter_context(path.open("wb")) for split, path in paths.items()}
            for block in _blocks(part, reading, limit):
                for split, text in ((TRAIN, block[:left]), (VALIDATION, block[left:])):
                    if text:
                        files[split].write(text.encode())
                left = max(0, left - len(block))
    return sizes


def _blocks(part: Part, reading: Reading, limit: int | None) -> Iterator[str]:
    left = limit
    for block in filter(None, part.source.text(part.split, reading)):
        yield block[:left]
        if left is not None and (left := left - len(block)) <= 0:
            return


def _characters_held_out(part: Part, size: int) -> int:
    count = size - int(size * (1 - part.held_out))
    if not size:
        raise InputError(f"{part.source.name} has no characters")
    if count == size and TRAIN in part.feeds:
        raise InputError(
            f"holding out {float(part.held_out):g} of {size} characters leaves none to train on",
            hint="lower data.validation_fraction, or add data",
        )
    return count
