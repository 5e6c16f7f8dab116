"""Attention through `scaled_dot_product_attention`, arranged so that a fused kernel takes it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plait.backends.torch.costs import Attention, window_blocks
from plait.backends.torch.flex import block_sparse_attention


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    segments: Tensor | None = None,
    *,
    causal: bool,
    scale: float | None,
    dropout: float = 0.0,
    random: bool = False,
    flex: bool = False,
) -> Tensor:
    if flex:
        return block_sparse_attention(q, k, v, segments, causal, None, scale)
    (batch, heads, queries, depth), (shared, keys) = q.shape, k.shape[1:3]
    if segments is not None:
        mask = _narrowed(mask, segments[:, None, :, None] == segments[:, None, None, :])
    causal = causal and queries != 1  # A lone query is the last, and sees every key.
    if causal and (mask is not None or queries != keys):
        # PyTorch's causal form takes no mask, and aligns the first query with the first key.
        earlier = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        mask, causal = _narrowed(mask, earlier), False
    kernels = Attention(q.device.type)
    if heads != shared and not kernels.shares_heads(
        q.itemsize, depth, v.shape[3], mask is not None
    ):
        if not causal and (mask is None or mask.shape[-3:-1].numel() == 1):
            # All queries see the same keys, as in decoding, so a group can be one head's rows.
            q = q.reshape(batch, shared, heads // shared * queries, depth)
        else:
            k, v = (x.repeat_interleave(heads // shared, 1) for x in (k, v))
    # With a strided last axis it would store all the scores.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    y = F.scaled_dot_product_attention(
        q, k, v, mask, dropout if random else 0.0, causal,
        scale=scale, enable_gqa=q.shape[1] != k.shape[1],
    )  # fmt: skip
    return y if q.shape[1] == heads else y.reshape(batch, heads, queries, v.shape[3])


def sliding_window(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    segments: Tensor | None,
    *,
    window: int,
    causal: bool,
    scale: float | None,
    flex: bool = False,
    **_: Any,
) -> Tensor:
    """For as many queries as keys, no dropout, and a mask that is the same for every query."""
    reaches_all = q.shape[2] <= window
    if flex and not (reaches_all and segments is None):
        return block_sparse_attention(q, k, v, segments, causal, window, scale)
    if reaches_all:
        return attention(q, k, v, mask, segments, causal=causal, scale=scale)
    banded = partial(_banded, window=window, causal=causal, scale=scale)
    if torch.is_grad_enabled():  # It would keep a mask entry for each query and each key in reach.
        return checkpoint(banded, q, k, v, mask, segments, use_reentrant=False)
    return banded(q, k, v, mask, segments)


def _banded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    segments: Tensor | None,
    *,
    window: int,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """One call, whose batch has every block of queries, each with the keys within its reach."""
    batch, heads, length, _ = q.shape
    block, before, after = window_blocks(window, causal)
    filler = -length % block

    def blocks(x: Tensor, before: int = 0, after: int = 0) -> Tensor:
        """From [B, H, L, D] to [B * blocks, H, before + block + after, D]."""
        padded = F.pad(x, (0, 0, before, filler + after))
        return padded.unfold(2, before + block + after, block).permute(0, 2, 1, 4, 3).flatten(0, 1)

    def in_reach(x: Tensor) -> Tensor:
        return blocks(x, before, after)

    real = q.new_ones((), dtype=torch.bool) if mask is None else mask
    real = real.expand(batch, real.shape[-3] if real.ndim > 2 else 1, 1, length)
    own, others = (torch.arange(n, device=q.device) for n in (block, before + block + after))
    behind = own[:, None] + before - others
    allowed = in_reach(real.mT).mT & (behind < window) & (behind >= (0 if causal else 1 - window))
    if segments is not None:
        column = segments[:, None, :, None]
        allowed = allowed & (blocks(column) == in_reach(column).mT)
    y = attention(blocks(q), in_reach(k), in_reach(v), allowed, causal=False, scale=scale)
    rows = y.transpose(1, 2).reshape(batch, length + filler, heads, v.shape[3])
    return rows[:, :length].transpose(1, 2)


def _narrowed(mask: Tensor | None, allowed: Tensor) -> Tensor:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)
