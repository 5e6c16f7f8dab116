"""PyTorch's own implementations of composites. `traits` says when each applies."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.backends.interpreter import Lowerings
from plait.backends.torch.head import linear_cross_entropy


def _layernorm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    dropout: float,
    scale: float | None,
    random: bool,
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if causal and (mask is not None or queries != keys):
        # PyTorch's causal form takes no mask, and aligns the first query with the first key.
        earlier = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        if mask is None or mask.dtype == torch.bool:
            mask = earlier if mask is None else mask & earlier
        else:
            mask = torch.where(earlier, mask, -torch.inf)
        causal = False
    if q.is_cuda and q.shape[1] != k.shape[1]:  # There, only some fused kernels take shared heads.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    # With a strided last axis it would store all the scores.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout if random else 0.0, causal,
        scale=scale, enable_gqa=q.shape[1] != k.shape[1],
    )  # fmt: skip


def _groupnorm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, eps: float
) -> Tensor:
    # Unlike their namesakes in `functional`, these two do not raise on a single value.
    return torch.group_norm(x, groups, weight, bias, eps)


def _batchnorm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    return torch.batch_norm(x, weight, bias, None, None, True, 0.0, eps, True)


def _cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int, **config: Any) -> Tensor:
    classes = logits.shape[-1]
    safe = torch.where(target == ignore_index, target, target.clamp(0, classes - 1))
    losses = F.cross_entropy(
        logits.reshape(-1, classes), safe.reshape(-1), ignore_index=ignore_index, **config
    )
    return losses.reshape(target.shape) if config["reduction"] == "none" else losses


KERNELS: Lowerings = {
    "activation.gelu": F.gelu,
    "math.softmax": torch.softmax,
    "math.log_softmax": torch.log_softmax,
    "math.layernorm": _layernorm,
    "projection.linear": F.linear,
    "attention.sdpa": _attention,
    "attention.gqa": _attention,
    "attention.flash": _attention,
    "activation.relu": torch.relu,
    "activation.swish": F.silu,
    "math.rmsnorm": lambda x, weight, *, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    "math.groupnorm": _groupnorm,
    "math.batchnorm": _batchnorm,
    "pooling.max_pool2d": F.max_pool2d,
    "pooling.avg_pool2d": lambda x, *, stride, **window: F.avg_pool2d(
        x, stride=stride or (), **window
    ),
    "train.loss.cross_entropy": _cross_entropy,
    "train.loss.linear_cross_entropy": linear_cross_entropy,
}
