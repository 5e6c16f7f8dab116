"""The `char_lm` model as a PyTorch module."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.recipe import BETAS, DECAY, Recipe, Shape


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, shape: Shape, vocab: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, shape.width)
        self.positions = nn.Parameter(torch.empty(shape.context, shape.width))
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * shape.layers if residual else 1) ** 0.5)

    def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x = self.blocks(self.embed(tokens) + self.positions[: tokens.shape[1]])
        logits = F.linear(self.norm(x), self.embed.weight)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}

    def optimizer(
        self, recipe: Recipe, *, fused: bool
    ) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LambdaLR]:
        groups = [
            {"params": [w for w in self.parameters() if w.ndim > 1], "weight_decay": DECAY},
            {"params": [w for w in self.parameters() if w.ndim < 2], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, recipe.args.lr, BETAS, fused=fused or None)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, recipe.factor)


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> dict[str, Tensor]:
        tokens, labels = map(torch.from_numpy, self.recipe.batch())
        return {"tokens": tokens, "labels": labels}


def peak_memory() -> dict[str, float]:
    """As Plait measures it on a GPU."""
    used = torch.cuda.is_initialized()
    return {"peak_memory_gb": torch.cuda.max_memory_allocated() / 2**30} if used else {}
