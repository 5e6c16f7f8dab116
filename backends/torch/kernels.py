"""PyTorch's own implementations of composites. `traits` says when each applies."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.backends.interpreter import Lowerings
from plait.backends.torch.attention import attention, sliding_window
from plait.backends.torch.head import linear_cross_entropy
from plait.backends.torch.linear import linear


def _layernorm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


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
    "projection.linear": linear,
    "attention.sdpa": attention,
    "attention.gqa": attention,
    "attention.flash": attention,
    "attention.sliding_window": sliding_window,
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
