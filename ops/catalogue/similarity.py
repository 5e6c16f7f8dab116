"""Objectives that train embeddings. Each compares a row with the others of its batch."""

from __future__ import annotations

from typing import NamedTuple

from pydantic import PositiveFloat

from plait.ops import Value, couple_rows, op
from plait.ops import tensor as T
from plait.ops.catalogue.normalisation import unit_length
from plait.ops.catalogue.objectives import Tally, mean
from plait.ops.catalogue.probability import log_softmax

_LEFT_OUT = -1e30
"""An exponent that adds nothing to a sum, and unlike -inf has a gradient."""


class Retrieval(NamedTuple):
    """What `objective.in_batch` gives."""

    loss: Tally
    accuracy: Tally
    """Of rows whose own match is the nearest."""


@op(
    "objective.in_batch",
    formula="-log softmax(scale * cos(x[i, 0], x[:, 1:])) at x[i, 1]",
    refs=["arXiv:1705.00652"],
    example=["normal(4, 2, 3)", "normal(4, 3, 5), scale=5"],
    numerics="full",
)
def in_batch(x: Value, *, scale: PositiveFloat = 20.0) -> Retrieval:
    """Scores embeddings [B, K, D]: each row's first is to find its second, among all the others.

    The candidates are every row's second, and any later ones, which are hard negatives.
    """
    T.expect_axes(x, "x", "B, K, D")
    couple_rows()
    (rows, texts, width), x = x.shape, unit_length(x)
    candidates = T.permute(x[:, 1:], (1, 0, 2)).reshape((texts - 1) * rows, width)
    scores = scale * (x[:, 0] @ candidates.swap())
    own = T.arange(rows)
    losses = -T.take_along(log_softmax(scores), own[:, None])[:, 0]
    return Retrieval(mean(losses), mean(T.equal(T.argmax(scores), own)))


class Ranking(NamedTuple):
    """What `objective.cosent` gives."""

    loss: Tally
    cosine: Value


@op(
    "objective.cosent",
    formula="log(1 + sum of exp(scale * (cos[j] - cos[i])) where target[i] > target[j])",
    refs=["doi:10.1109/TASLP.2024.3402087"],
    example="normal(5, 2, 3), integers(3, 5), scale=2",
    numerics="full",
)
def cosent(x: Value, target: Value, *, scale: PositiveFloat = 20.0) -> Ranking:
    """Scores pairs of embeddings [B, 2, D] by whether their cosines are in the targets' order.

    So the targets may be on any scale. The batch has one loss, of which each row is given the
    share that its comparisons have in the sum.
    """
    T.expect_axes(x, "x", "B, 2, D")
    T.expect_shape(target, "target", x.shape[:1])
    couple_rows()
    x = unit_length(x)
    cosine = (x[:, 0] * x[:, 1]).sum(-1)
    above = target[:, None] > target
    exponents = T.where(above, scale * (cosine - cosine[:, None]), _LEFT_OUT)
    peak = T.stop_gradient(T.maximum(exponents.max(), 0))
    terms = T.exp(exponents - peak)
    total = terms.sum()
    # With nothing to compare, the loss is 0 whatever its shares.
    shares = (terms.sum(0) + terms.sum(1)) / T.where(total > 0, 2 * total, 1)
    loss = peak + T.log(T.exp(-peak) + total)
    return Ranking(mean(loss * shares * x.shape[0]), cosine)
