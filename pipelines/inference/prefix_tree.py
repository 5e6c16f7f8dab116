"""Many texts in one row of a batch, with whatever they start with in common there just once."""

from __future__ import annotations

from collections.abc import Sequence

from plait.ops import Value
from plait.ops import tensor as T
from plait.ops.graph import Site
from plait.pipelines.inference.next_token import Placing

ENDS = "prefix-tree-ends"
"""An input: for each token, the place in the row after the last token that continues it."""


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class PrefixTree:
    """A tree's tokens in depth-first order. A text shares its start with the one added before."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.latest: list[int] = []
        self._places: list[int] = []

    @property
    def branches(self) -> bool:
        """If not, it is one plain text."""
        return self.positions[-1] != len(self.tokens) - 1

    def size_with(self, text: list[int]) -> int:
        return len(self.tokens) + len(text) - shared_length(self.latest, text)

    def add(self, text: list[int]) -> list[int]:
        """Gives the place in the row of each of its tokens."""
        shared, start = shared_length(self.latest, text), len(self.tokens)
        self.tokens += text[shared:]
        self.positions += range(shared, len(text))
        self.ends += [0] * (len(text) - shared)
        self.latest, self._places = text, [*self._places[:shared], *range(start, len(self.tokens))]
        for place in self._places:
            self.ends[place] = len(self.tokens)
        return self._places


class TreeAttention(Placing):
    """Each token sees itself and its ancestors, which are the text that it continues."""

    def visible(self, site: Site) -> tuple[Value, Value, Value, Value]:
        places, ends = T.arange(self.time), self.input(ENDS, self.time)
        allowed = (places <= places[:, None]) & (places[:, None] < ends)
        return site.inputs["k"], site.inputs["v"], self.positions(), allowed[None, None]
