"""Learned tables, looked up by id."""

from __future__ import annotations

import math
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from plait.errors import InputError
from plait.ops import Init, Value, op, parameter
from plait.ops import tensor as T
from plait.ops.catalogue.convolution import conv2d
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


@op(
    "embedding.bag",
    formula="sum, mean or max of weight[ids] over each bag",
    refs=["torch.nn.functional.embedding_bag"],
    example=[
        "integers(5, 2, 3), vocab_size=5, d_model=4, mode='mean'",
        "[3, 0, 1, 4, 2], [0, 2, 2], vocab_size=5, d_model=4",
        "[3, 0, 1, 4, 2], [0, 2, 2], vocab_size=5, d_model=4, mode='max', init_std=1",
    ],
)
def bag(
    ids: Value,
    offsets: Value | None = None,
    *,
    vocab_size: PositiveSize,
    d_model: PositiveSize,
    mode: Literal["sum", "mean", "max"] = "sum",
    init_std: NonNegativeFloat = 0.02,
    init: Init | None = None,
) -> Value:
    """One vector for each bag: a row of ids [B, n], or a run of ids [n] from its offset [B].

    An empty bag gives zeros.
    """
    vectors = token(ids, vocab_size=vocab_size, d_model=d_model, init_std=init_std, init=init)
    if offsets is None:
        T.expect_axes(ids, "without offsets, ids", "B, n")
        if mode == "sum" or ids.shape[1] == 0:
            return vectors.sum(1)
        return vectors.mean(1) if mode == "mean" else vectors.max(1)
    T.expect_axes(ids, "with offsets, ids", "n")
    T.expect_axes(offsets, "offsets", "B")
    count, bags = ids.shape[0], offsets.shape[0]
    if bags == 0:
        raise InputError("offsets must start at least one bag")
    starts = T.checked_index(offsets, count + 1, "offsets")
    ends = T.pad(starts, 0, 0, 1)[1:] + T.equal(T.arange(bags), bags - 1) * count
    T.check(T.equal(starts[0], 0) & (ends >= starts), "offsets must start at 0 and never fall")
    opened = T.scatter_add(T.full([count + 1], 0), starts, T.full([bags], 1))
    owner = T.maximum(T.narrow(T.cumsum(opened), 0, 0, count) - 1, 0)
    sizes = (ends - starts)[:, None]
    if mode == "max":
        # Sorting by value and then, stably, by bag leaves each bag's largest at its end.
        order = T.argsort(vectors, 0)
        order = T.take_along(order, T.argsort(T.take(owner, order), 0), 0)
        ranked = T.pad(T.take_along(vectors, order, 0), 0, 1, 0, -math.inf)
        return T.where(sizes > 0, T.take(ranked, ends), 0)
    totals = T.scatter_add(T.full([bags, d_model], 0.0), owner[:, None], vectors, 0)
    return totals / T.maximum(sizes, 1) if mode == "mean" else totals


@op(
    "embedding.prepend",
    formula="concat([weight, x], dim=1)",
    refs=["arXiv:2010.11929"],
    example="normal(2, 3, 4), count=2",
)
def prepend(x: Value, *, count: PositiveInt = 1, init: Init = Init(std=0.02)) -> Value:
    """Puts learned vectors, such as a class token, in front of every sequence of x [B, L, D]."""
    T.expect_axes(x, "x", "B, L, D")
    batch, _, width = x.shape
    tokens = parameter("weight", (count, width), init)
    return T.concat([T.broadcast(tokens, (batch, count, width)), x], 1)


@op(
    "embedding.patches",
    formula="a linear map of each square of patch_size pixels, row by row",
    refs=["arXiv:2010.11929"],
    example="normal(2, 3, 4, 2), patch_size=2, d_model=5",
)
def patches(
    x: Value, *, patch_size: PositiveInt, d_model: PositiveSize, init: Init | None = None
) -> Value:
    """Turns images [B, C, H, W] into sequences [B, patches, d_model]."""
    T.expect_axes(x, "x", "B, C, H, W")
    batch, _, height, width = x.shape
    if height % patch_size != 0 or width % patch_size != 0:
        raise InputError(
            f"patches of {patch_size} do not tile an image of {height} by {width}",
            hint="choose a patch size that divides both sides",
        )
    y = conv2d(x, out_channels=d_model, kernel_size=patch_size, stride=patch_size, init=init)
    return y.reshape(batch, d_model, y.shape[2] * y.shape[3]).swap()
