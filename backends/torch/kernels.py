"""PyTorch's own implementations of composites. `traits` says when each applies."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.backends.interpreter import Lowerings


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
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout if random else 0.0, is_causal=causal, scale=scale
    )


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
    "train.loss.cross_entropy": _cross_entropy,
}
