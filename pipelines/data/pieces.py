"""Encode a document in independent pieces, to exactly the ids of encoding it whole.

No rule about spaces holds for every tokenizer, so the tokenizer itself is asked. A place is a cut
if the text after it leaves the tokens before it alone, and if those tokens do not depend on where
their own text began. A piece is then encoded behind some of the text before it, whose tokens are
dropped; this also absorbs the space that SentencePiece puts at the start of a text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from plait.errors import InputError, StepError
from plait.pipelines.data.codec import Codec
from plait.pipelines.data.text import ROW_LIMIT

PIECE_BYTES = 1 << 15
_PIECES_IN_SHARD = 16
_MARGIN_BYTES = 512
_SEAM_TOKENS = 2
_WORD_END = re.compile(r"(?<=\S)\s")


@dataclass(frozen=True)
class Shard:
    """Consecutive pieces of a UTF-8 file, between these byte offsets."""

    path: Path
    cuts: tuple[int, ...]


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray
    follows: list[int]
    """The ids that must end the piece before, or the two saw their seam differently."""


def plan_shards(codec: Codec, path: Path, piece_bytes: int = PIECE_BYTES) -> list[Shard]:
    size, cuts = path.stat().st_size, [0]
    with path.open("rb") as file:
        for near in range(piece_bytes, size - _MARGIN_BYTES, piece_bytes):
            if (cut := _cut_near(codec, file, near)) is not None and cut > cuts[-1]:
                cuts.append(cut)
            elif near - cuts[-1] > ROW_LIMIT:
                raise InputError(
                    f"the text runs on for over {ROW_LIMIT:,} bytes, from byte {cuts[-1]:,}, with "
                    "no place where the tokenizer ends a token regardless of what surrounds it",
                    hint="break up the run, or use tokenizer=byte",
                )
    cuts.append(size)
    starts = range(0, len(cuts) - 1, _PIECES_IN_SHARD)
    return [Shard(path, tuple(cuts[start : start + _PIECES_IN_SHARD + 1])) for start in starts]


def encode_shard(codec: Codec, shard: Shard) -> list[Encoded]:
    """Needs nothing but its arguments and the file, so shards may run anywhere, in any order."""
    with shard.path.open("rb") as file:
        margins = [read_span(file, cut - _MARGIN_BYTES, cut) for cut in shard.cuts[:-1]]
        pieces = [read_span(file, start, end) for start, end in pairwise(shard.cuts)]
    wholes = codec.encode([margin + piece for margin, piece in zip(margins, pieces, strict=True)])
    encoded = []
    for before, whole in zip(codec.encode(margins), wholes, strict=True):
        if whole[: len(before)] != before:
            raise _inexact()
        ids = np.array(whole[len(before) :], dtype=np.uint32)
        encoded.append(Encoded(ids, before[-_SEAM_TOKENS:]))
    return encoded


def join(shards: Iterable[list[Encoded]]) -> Iterator[np.ndarray]:
    """The ids of a document's shards, given in order, with every seam checked."""
    last: list[int] = []
    for piece in chain.from_iterable(shards):
        if piece.follows and last[-len(piece.follows) :] != piece.follows:
            raise _inexact()
        last = [*last, *piece.ids[-_SEAM_TOKENS:].tolist()][-_SEAM_TOKENS:]
        yield piece.ids


def decode_stream(
    decode: Callable[[list[int]], str], ids: np.ndarray, piece_tokens: int = PIECE_BYTES
) -> Iterator[str]:
    """The text of a token stream, by the same means: each piece is decoded behind a margin."""
    start = 0
    while start < len(ids):
        end, margin = start + piece_tokens, max(0, start - 16)
        before = decode(ids[margin:start].tolist())
        # A piece may not end inside a character, whose first bytes decode to U+FFFD.
        while end < len(ids) and decode(ids[max(0, end - 16) : end].tolist()).endswith("\ufffd"):
            end += 1
        yield decode(ids[margin:end].tolist())[len(before) :]
        start = end


def read_span(file: BinaryIO, start: int, end: int) -> str:
    """The characters that lie wholly between two byte offsets of a valid UTF-8 file."""
    file.seek(start := max(0, start))
    return file.read(end - start).decode(errors="ignore")


def _cut_near(codec: Codec, file: BinaryIO, near: int) -> int | None:
    file.seek(near)
    near += next((i for i, byte in enumerate(file.read(4)) if byte & 0xC0 != 0x80), 0)
    ahead = read_span(file, near, near + _MARGIN_BYTES)
    word_ends = (match.start() for match in _WORD_END.finditer(ahead))
    for at in chain(islice(word_ends, 8), range(min(8, len(ahead)))):
        cut = near + len(ahead[:at].encode())
        before = read_span(file, cut - _MARGIN_BYTES, cut)
        after = read_span(file, cut, cut + _MARGIN_BYTES)
        starts = [before[1:], before[2:], read_span(file, cut - 2 * _MARGIN_BYTES, cut)]
        alone, followed, *others = codec.encode([before, before + after, *starts])
        seam = alone[-_SEAM_TOKENS:]
        settled = len(seam) == _SEAM_TOKENS and all(ids[-len(seam) :] == seam for ids in others)
        if settled and followed[: len(alone)] == alone:
            return cut
    return None


def _inexact() -> StepError:
    return StepError(
        f"this tokenizer's ids depend on text over {_MARGIN_BYTES} bytes away, so the document "
        "cannot be encoded in pieces",
        hint="give the text as rows, with data.format=lines or as JSON Lines",
    )
