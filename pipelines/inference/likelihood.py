"""How likely a language model finds a continuation, and whether it would have chosen it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plait.backends.interface import Backend
from plait.errors import StepError
from plait.ops.graph import Graph
from plait.ops.lazy import Weights
from plait.ops.spec import InputSpec, NodeSpec
from plait.ops.types import Precision
from plait.pipelines.inference.next_token import LOGITS, PICKS, POSITIONS, NextToken
from plait.pipelines.inference.prefix_tree import ENDS, PrefixTree, TreeAttention
from plait.pipelines.inference.prompts import Pair
from plait.pipelines.models.model import Model

_TARGETS, _LOSSES, _GREEDY = "likelihood-targets", "likelihood-losses", "likelihood-greedy"
_WIDTH_ON_A_CPU, _WIDTH = 384, 2048
"""Tokens in a call. Attention's cost grows with it, and that of reading the weights is shared."""
_WIDEST = 8192
"""A prompt's choices are kept together up to this, since a mask has its square in entries."""


class Scored(NamedTuple):
    """What a model makes of a continuation."""

    log_likelihood: float
    """In nats, summed over its tokens."""
    is_greedy: bool
    """Whether each of its tokens was the likeliest."""


@dataclass(frozen=True)
class Scoring:
    """The graphs that give the loss and the likeliest token at the picked places of one row."""

    model: NextToken
    plain: Graph
    tree: Graph | None
    """For a row that is a `PrefixTree`. None if the model has an `obstacle` to that."""
    obstacle: str | None

    @staticmethod
    def of(model: Model, precision: Precision = "fp32") -> Scoring:
        picked = NextToken.of(model).picked()
        logits, unreduced = picked.model.spec.outputs[LOGITS], {"reduction": "none"}
        nodes = {
            _LOSSES: NodeSpec(
                op="train.loss.cross_entropy", inputs=[logits, _TARGETS], config=unreduced
            ),
            _GREEDY: NodeSpec(op="reduce.argmax", inputs=logits, config={"dim": -1}),
        }
        targets = InputSpec(shape=(1, "picks"), dtype="int64")
        scored = picked.extended({_TARGETS: targets}, nodes, {name: name for name in nodes})
        attention = TreeAttention(1, scored.time)
        tree = scored.of_one_row(precision, attention)
        obstacle = attention.obstacle(tree)
        return Scoring(scored, scored.of_one_row(precision), None if obstacle else tree, obstacle)

    @property
    def graphs(self) -> list[Graph]:
        return [self.plain, self.tree] if self.tree else [self.plain]


@dataclass
class _Row:
    """What one call computes."""

    tree: PrefixTree = field(default_factory=PrefixTree)
    picks: dict[tuple[int, int], int] = field(default_factory=dict)
    """Each place and the token that is scored there, with its number among these."""
    pairs: dict[int, list[int]] = field(default_factory=dict)
    """The picks that make up each pair's continuation."""

    def add(self, number: int, pair: Pair) -> None:
        places = self.tree.add(pair.inputs)[-len(pair.continuation) :]
        wanted = zip(places, pair.continuation, strict=True)
        self.pairs[number] = [self.picks.setdefault(pick, len(self.picks)) for pick in wanted]


class Likelihood:
    """Scores continuations. Its graphs are traced, and the weights placed, just once."""

    def __init__(
        self, model: Model, weights: Weights, backend: Backend, precision: Precision = "fp32"
    ) -> None:
        self.plan, self._backend = Scoring.of(model, precision), backend
        self._graphs = [backend.fitted(graph, weights) for graph in self.plan.graphs]
        self._executables = [backend.compile(graph) for graph in self._graphs]
        self._variables = backend.hold(self._graphs[0].variables, weights)

    def __call__(
        self, pairs: Sequence[Pair], progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[Scored]:
        """Each pair must fit the model's context. No score depends on the other pairs."""
        scores: dict[int, Scored] = {}
        for row in self._rows(pairs):
            losses, greedy = self._score(row)
            for number, picks in row.pairs.items():
                scores[number] = Scored(-float(losses[picks].sum()), bool(greedy[picks].all()))
            progress(len(scores), len(pairs))
        return [scores[number] for number in range(len(pairs))]

    def _rows(self, pairs: Sequence[Pair]) -> Iterator[_Row]:
        """In sorted order, pairs that start alike are neighbours."""
        usual = _WIDTH_ON_A_CPU if self._backend.traits.device == "cpu" else _WIDTH
        row, context = _Row(), None
        for number in sorted(range(len(pairs)), key=pairs.__getitem__):
            pair = pairs[number]
            inputs = pair.inputs
            width = (
                _WIDEST if pair.context == context else min(max(usual, 2 * len(inputs)), _WIDEST)
            )
            fits = self.plan.tree and row.tree.size_with(inputs) <= width
            if row.pairs and not (fits or inputs == row.tree.latest):
                yield row
                row = _Row()
            row.add(number, pair)
            context = pair.context
        if row.pairs:
            yield row

    def _score(self, row: _Row) -> tuple[np.ndarray, np.ndarray]:
        """Each pick's loss, and whether its token was the likeliest."""
        backend, tree, size = self._backend, row.tree, len(row.tree.tokens)
        length = backend.bucket(size) if self.plan.tree else size
        if not tree.branches:  # Padding then takes positions, of which a model has only so many.
            length = min(length, self.plan.model.model.context or length)
        padding, count = [0] * (length - size), len(row.picks)
        places, targets = np.array([*row.picks, *[(0, 0)] * (backend.bucket(count) - count)]).T
        inputs = {
            **self.plan.model.inputs([tree.tokens + padding]),
            POSITIONS: np.array([tree.positions + padding]),
            ENDS: np.array([*tree.ends, *range(size + 1, length + 1)]),
            PICKS: places,
            _TARGETS: targets[None],
        }
        graph, execute = self._graphs[tree.branches], self._executables[tree.branches]
        result = execute(self._variables | backend.feed(graph, inputs), 0)
        backend.verify(graph, result.checks)
        losses, greedy = (backend.fetch(result.outputs[name])[0] for name in (_LOSSES, _GREEDY))
        if np.isnan(losses).any():
            raise StepError("the model's logits hold NaN")
        return losses.astype(np.float64), greedy == targets
