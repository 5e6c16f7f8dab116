"""Learned tables, looked up by id."""

from __future__ import annotations

from pydantic import NonNegativeFloat

from plait.ops import Init, Value, op, parameter
from plait.ops import tensor as T
from plait.ops.sizes import PositiveSize


@op(
    "embedding.token",
    formula="weight[ids]",
    refs=["torch.nn.functional.embedding"],
    example="integers(5, 2, 3), vocab_size=5, d_model=4",
)
def token(
    ids: Value,
    *,
    vocab_size: PositiveSize,
    d_model: PositiveSize,
    init_std: NonNegativeFloat = 0.02,
    init: Init | None = None,
) -> Value:
    """A learned vector for each id."""
    table = parameter("weight", (vocab_size, d_model), init or Init(std=init_std))
    return T.take(table, T.checked_index(ids, vocab_size, "ids"))
