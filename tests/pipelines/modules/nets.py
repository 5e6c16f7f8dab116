"""Modules as users write them. Each test's project has a copy of this file."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, vocab, width=8):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(vocab, width), nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


class Stateful(nn.Module):
    """It has ties, buffers of each kind, a frozen moving average and its own recomputation."""

    def __init__(self, vocab, width=8, noise=0.0):
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocab, width), nn.BatchNorm1d(width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, vocab, bias=False)
        self.head.weight, self.noise = self.embed.weight, noise
        self.average = nn.Parameter(torch.zeros(width), requires_grad=False)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("keep", torch.arange(width) > 0)
        self.register_buffer("unsaved", torch.randn(width), persistent=False)

    def forward(self, x):
        x = self.norm(self.embed(x).flatten(0, 1)).unflatten(0, x.shape) * self.keep + self.unsaved
        if self.training:
            self.seen = self.seen + 1
            self.average.data.lerp_(self.mix.bias.data, 0.5)
            x = F.dropout(x, self.noise) * (1 + self.noise * (random.random() + np.random.rand()))
        x = checkpoint(self.mix, x, use_reentrant=False) + self.average + self.seen / 100
        return self.head(x.tanh())


class Compilable(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocab, vocab), nn.BatchNorm1d(vocab)

    def forward(self, tokens):
        return self.norm(self.embed(tokens).mT).mT


class Bag(nn.Module):
    def __init__(self, vocab, classes):
        super().__init__()
        self.embed, self.out = nn.Embedding(vocab, 8, sparse=True), nn.Linear(8, classes)

    def forward(self, input_ids, attention_mask=None):
        total = (self.embed(input_ids) * attention_mask[..., None]).sum(1)
        return self.out(total / attention_mask.sum(1, keepdim=True))


class Unmasked(Bag):
    def forward(self, tokens):
        return self.out(self.embed(tokens).mean(1))


class Tagger(Bag):
    def forward(self, tokens):
        return self.out(self.embed(tokens))


class Body(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embed = nn.Embedding(vocab, 8)

    def forward(self, tokens):
        return {"hidden": self.embed(tokens).cumsum(1)}


class OwnLoss(Net):
    def forward(self, tokens, targets):
        logits = super().forward(tokens)
        return {"logits": logits, "loss": F.cross_entropy(logits.mT, targets)}


class SeesAhead(Net):
    def forward(self, tokens):
        return super().forward(tokens.flip(1)).flip(1)


class LastOnly(Net):
    def forward(self, tokens):
        return super().forward(tokens)[:, -1]


class LosesALoss(Net):
    def forward(self, tokens):
        return super().forward(tokens), self.head.weight.square().mean()


class WantsMore(Net):
    def forward(self, tokens, state):
        return super().forward(tokens)


class ExtraState(Net):
    def get_extra_state(self):
        return {"calls": 0}


@dataclass
class Settings:
    vocab: int
    table: str | None = None


class Configured(Net):
    def __init__(self, settings):
        super().__init__(settings.vocab)
        if settings.table:
            self.head.bias.data += float(np.loadtxt(settings.table))


class Wrapper(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        if isinstance(backbone, str):
            import transformers

            backbone = transformers.AutoModelForCausalLM.from_pretrained(backbone)
        self.backbone = backbone

    def forward(self, tokens):
        return self.backbone(tokens).logits


def make(vocab):
    return Net(vocab)
