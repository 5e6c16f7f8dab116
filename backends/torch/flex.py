"""Windows and segments through FlexAttention, which skips the blocks that are wholly masked."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from plait.backends.torch.internals import LEFT_TO_DYNAMO, is_being_traced, own_operators

_BLOCK = 128


def block_sparse_attention(*arguments: Any) -> Tensor:
    """It takes the arguments of `_attend`."""
    return (own_operators.flex if is_being_traced() else _compiled())(*arguments)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> Any:
    length = q.shape[2]
    farthest = length if window is None else window - 1
    mask = block_mask(length, 0 if causal else -farthest, farthest, segments, q.device)
    return flex_attention(q, k, v, None, mask, scale, enable_gqa=q.shape[1] != k.shape[1])


def block_mask(
    length: int, nearest: int, farthest: int, segments: Tensor | None, device: torch.device
) -> BlockMask:
    """Allows a query the keys of its segment that lie from `nearest` to `farthest` behind it.

    `create_block_mask` would look at every query and key. This looks at each block's extremes.
    """
    count = (length + _BLOCK - 1) // _BLOCK
    starts = torch.arange(count, device=device) * _BLOCK
    behind = (starts[:, None] - starts)[None]
    least, most = behind - (_BLOCK - 1), behind + (_BLOCK - 1)
    whole = starts + _BLOCK <= length
    some = (most >= nearest) & (least <= farthest)
    every = (least >= nearest) & (most <= farthest) & whole & whole[:, None]
    if segments is not None:
        filled = segments[:, torch.arange(count * _BLOCK, device=device).clamp(max=length - 1)]
        low, high = filled.reshape(-1, count, _BLOCK, 1).aminmax(dim=2)
        some = some & (low <= high.mT) & (high >= low.mT)
        every = every & (low == high.mT) & (high == low.mT)

    def allowed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        near = (query - key >= nearest) & (query - key <= farthest)
        if segments is None:
            return near
        query, key = query.clamp(max=length - 1), key.clamp(max=length - 1)
        return near & (segments[row, query] == segments[row, key])

    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), _BLOCK, allowed, (length, length)
    )


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are chosen, and those first."""
    flags = chosen[:, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Callable[..., Tensor]:
    options: dict[str, Any] = {"fullgraph": True, "recompile_limit": 256}
    return torch.compile(_attend, **options)


# Dynamo cannot read FlexAttention from a traced graph, so there this operator holds its place.
torch.library.define(
    "plait::flex",
    "(Tensor q, Tensor k, Tensor v, Tensor? segments, bool causal, int? window, float? scale)"
    " -> Tensor",
)
torch.library.register_fake("plait::flex", lambda q, *_: torch.empty_like(q))
LEFT_TO_DYNAMO[own_operators.flex.default] = _attend
