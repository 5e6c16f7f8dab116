"""Ways to tell a model where each token stands."""

from __future__ import annotations

from pydantic import PositiveInt

from plait.ops import Init, Value, op, parameter
from plait.ops import tensor as T


@op(
    "positional.learned",
    formula="x + weight[positions]",
    refs=["arXiv:1705.03122"],
    example="normal(2, 3, 4), context=5",
)
def learned(
    x: Value, positions: Value | None = None, *, context: PositiveInt, init: Init | None = None
) -> Value:
    """Adds a learned vector for each position to x [..., L, D]. Positions default to 0, 1, ..."""
    T.expect_axes(x, "x", "..., L, D")
    table = parameter("weight", (context, x.shape[-1]), init or Init(std=0.02))
    positions = T.arange(x.shape[-2]) if positions is None else positions
    return x + T.take(table, T.checked_index(positions, context, "positions"))
