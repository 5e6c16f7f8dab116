"""Hashes by which the same input is known again: in another split, file, format or run.

Models store them, so they must stay the same from release to release.
"""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plait.pipelines.data.conversations import CONVERSATION, Conversation
from plait.pipelines.data.readers.cells import fits_float32
from plait.pipelines.data.storage import is_list_of_text, joined, read_batches
from plait.pipelines.data.task import Task, find_task
from plait.pipelines.data.types import LABEL, TARGETS

MEDIA_COLUMNS = ("image", "audio")
NO_HASHES = np.empty(0, np.uint64)

_ANSWERS = (LABEL, TARGETS)
_ASCII = bytes(range(128))
_PLAIN_ASCII = bytes.maketrans(_ASCII, re.sub(r"\s", " ", _ASCII.decode().lower()).encode())
_BLOCK_TOKENS = 1 << 17
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hash_of(*parts: bytes) -> int:
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little") + part)
    return int.from_bytes(hasher.digest(), "little")


def scrambled(hashes: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: a one-to-one map in which every bit affects every other."""
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> np.uint64(31))


@dataclass(frozen=True)
class RowHashes:
    """The hash of each row's input: all that a model is given, and not what it should answer."""

    inputs: np.ndarray
    openings: np.ndarray
    """The input of each reply in a conversation but its last, row by row and shortest first."""
    opening_rows: np.ndarray
    """The row that each of `openings` is from."""

    @staticmethod
    def of(path: Path, task: str | None = None) -> RowHashes:
        """Of a file of stored rows. Tokenizing them changes nothing, as their text is kept."""
        inputs, openings, opening_rows = array("Q"), array("Q"), array("Q")
        for batch in read_batches(path):
            for *earlier, last in _hashes_by_row(batch, find_task(task) if task else None):
                openings.extend(earlier)
                opening_rows.extend([len(inputs)] * len(earlier))
                inputs.append(last)
        return RowHashes(np.array(inputs), np.array(openings), np.array(opening_rows, np.int64))

    @staticmethod
    def joined(parts: Sequence[RowHashes]) -> RowHashes:
        starts = np.cumsum([0, *(len(part.inputs) for part in parts)])
        rows = [part.opening_rows + start for part, start in zip(parts, starts, strict=False)]
        return RowHashes(
            np.concatenate([NO_HASHES, *(part.inputs for part in parts)]),
            np.concatenate([NO_HASHES, *(part.openings for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *rows]),
        )

    def groups(self) -> np.ndarray:
        """As `inputs`, but a conversation that continues another row takes that row's hash."""
        continuing = np.isin(self.openings, self.inputs)
        rows, shortest = np.unique(self.opening_rows[continuing], return_index=True)
        groups = self.inputs.copy()
        groups[rows] = self.openings[continuing][shortest]
        return groups

    def among(self, inputs: np.ndarray, openings: np.ndarray) -> np.ndarray:
        """Which rows equal one of those others, begin it or continue it."""
        found = np.isin(self.inputs, inputs) | np.isin(self.inputs, openings)
        found[self.opening_rows[np.isin(self.openings, inputs)]] = True
        return found


def _hashes_by_row(batch: pa.RecordBatch, task: Task | None) -> Iterator[list[int]]:
    if task:
        batch = batch.select([name for name in batch.schema.names if name not in task.answers])
    for index, field in enumerate(batch.schema):
        if is_list_of_text(field.type):
            batch = batch.set_column(index, field.name, joined(batch.column(index)))
    texts = [field.name for field in batch.schema if pa.types.is_large_string(field.type)]
    numbers = sorted(name for name in batch.schema.names if name not in texts)
    media = [name for name in MEDIA_COLUMNS if name in numbers]
    features = [name for name in numbers if name not in _ANSWERS]
    role = next((name for name in ("messages", "text", "prompt") if name in texts), None)
    if media:
        return ([hash_of(cell)] for cell in _cells(batch.column(media[0]), np.asarray))
    if task and task.reads_text and not role:
        rows = batch.select(list(task.given)).to_pylist()
        return ([hash_of(*(_plain(str(cell)) for cell in row.values()))] for row in rows)
    if (features and not role) or not texts:
        columns = [_cells(batch.column(name), _typeless) for name in features or numbers]
        return ([hash_of(*cells)] for cells in zip(*columns, strict=True))
    if role is None:
        return ([hash_of(*map(_plain, row.values()))] for row in batch.select(texts).to_pylist())
    kept = [name for name in (role, CONVERSATION) if name in texts]
    if kept == ["text"]:
        return ([hash_of(_plain(text))] for text in batch["text"].to_pylist())
    return (_text_hashes(row, role) for row in batch.select(kept).to_pylist())


def _text_hashes(row: Mapping[str, str], role: str) -> list[int]:
    if not (stored := row.get("messages") or row.get(CONVERSATION)):
        return [hash_of(_plain(row[role]))]
    try:
        turns, variables = Conversation.loads(stored)
    except (ValueError, LookupError, TypeError, AttributeError):  # Text that only has that name.
        return [hash_of(_plain(stored))]
    given = [json.dumps(variables, sort_keys=True).encode()] if variables else []
    hashes = []
    for turn in turns:
        if turn.get("role") != "assistant":
            given.append(_plain(str(turn.get("content"))))
        elif given:
            hashes.append(hash_of(*given))
    # With no turn but the assistant's, the replies are all that tells rows apart.
    return hashes or [hash_of(_plain(stored))]


def _plain(text: str) -> bytes:
    """Without the letter case and spacing that many tokenizers drop."""
    text = unicodedata.normalize("NFC", text)
    data = text.encode()
    others = data.translate(None, _ASCII).decode()
    if others.casefold() != others or re.search(r"\s", others):
        return " ".join(text.casefold().split()).encode()
    # Where only ASCII changes, which is usual, the same is four times quicker on bytes.
    data = data.translate(_PLAIN_ASCII)
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return data.strip(b" ")


def _cells(column: pa.Array, convert: Callable[[np.ndarray], np.ndarray]) -> list[bytes]:
    """Each row's numbers, as the bytes of their converted values."""
    ragged = pa.types.is_large_list(column.type)
    values = convert((column.flatten() if ragged else column).to_numpy(zero_copy_only=False))
    offsets = column.offsets.to_numpy() if ragged else np.arange(len(column) + 1)
    flat, ends = values.tobytes(), (offsets - offsets[0]) * values.itemsize
    return [flat[start:end] for start, end in pairwise(ends.tolist())]


def _typeless(values: np.ndarray) -> np.ndarray:
    """The same bits in any type that keeps the numbers, since one more row may widen a column."""
    with np.errstate(over="ignore"):
        floats = np.where(fits_float32(values), values.astype("<f4"), values.astype("<f8"))
    bits = (floats + 0.0).view("<i8")  # The sum makes -0.0 into 0.0.
    return np.where(np.abs(floats) < 2**53, bits, values) if values.dtype.kind == "i" else bits


def file_hash(cell: Any) -> int:
    """Of an image or a clip as it was given, whatever size or rate it is then brought to."""
    cell = cell.get("bytes") if isinstance(cell, Mapping) else cell
    if isinstance(cell, Path):
        cell = cell.read_bytes()
    return hash_of(cell if isinstance(cell, bytes) else np.asarray(cell).tobytes())


def passage_length(vocab: int | None) -> int:
    """In tokens: too many to recur by chance. A small vocabulary is of characters or bytes."""
    return 128 if (vocab or 0) < 512 else 64


def passages(tokens: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The hash of the `length` tokens from each position, by blocks. `length` is a power of 2."""
    for start in range(0, len(tokens) - length + 1, _BLOCK_TOKENS):
        yield _rolling(tokens[start : start + _BLOCK_TOKENS + length - 1], length)


def chosen_passages(tokens: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The least of every `length` neighbouring hashes, which is known as winnowing.

    Two streams that share twice `length` tokens share one of these, wherever those lie. They are
    also too far apart for anyone to rebuild the text by guessing on from a passage that they know.
    """
    overlap = 2 * (length - 1)
    for start in range(0, len(tokens) - overlap, _BLOCK_TOKENS):
        least = _rolling(tokens[start : start + _BLOCK_TOKENS + overlap], length)
        for width in _doublings(length):
            least = np.minimum(least[:-width], least[width:])
        yield least[np.append(True, least[1:] != least[:-1])]


def smallest(blocks: Iterable[np.ndarray], count: int) -> np.ndarray:
    """The `count` least distinct hashes, in order: a sample that two sets can be compared by."""
    kept = NO_HASHES
    for block in blocks:
        new = block[block < kept[-1]] if len(kept) == count else block
        if len(new):
            merged = np.sort(np.concatenate([kept, np.sort(new)]), kind="stable")
            kept = merged[np.append(True, merged[1:] != merged[:-1])][:count]
    return kept


def _rolling(tokens: np.ndarray, length: int) -> np.ndarray:
    hashes = scrambled(tokens.astype(np.uint64) + _ODD)
    for width in _doublings(length):
        first = hashes[:-width] * _ODD
        hashes = (first ^ (first >> np.uint64(32))) + hashes[width:]
    return scrambled(hashes)


def _doublings(length: int) -> list[int]:
    return [1 << power for power in range(length.bit_length() - 1)]
