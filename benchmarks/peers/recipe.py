"""What all contenders share: the model's sizes, the data, the schedule and the clock."""

from __future__ import annotations

import argparse
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    vocab: int | None = None
    """By default, the number of characters in the text."""
    kv_heads: int | None = None
    """With `hidden`, it makes the model a Llama."""
    hidden: int | None = None

    @property
    def tokens(self) -> int:
        return self.batch * self.context

    def flops_per_token(self, vocab: int) -> int:
        """Of a GPT: forward and backward, with attention over the full square."""
        layer = 12 * self.width**2 + 2 * self.context * self.width
        return 6 * (self.layers * layer + vocab * self.width)


SHAPES = {
    "small": Shape(4, 4, 128, 64, 12),
    "wide": Shape(6, 6, 384, 256, 4, 8192),
    "gpt2": Shape(12, 12, 768, 1024, 64, 50257),
    "llama": Shape(22, 32, 2048, 2048, 4, 32000, kv_heads=4, hidden=5632),  # TinyLlama's 1.1B.
    "tiny_gpt2": Shape(2, 2, 16, 16, 2, 257),
    "tiny_llama": Shape(2, 2, 16, 16, 2, 257, kv_heads=1, hidden=32),
}
WARMUP = 100
BETAS, DECAY = (0.9, 0.99), 0.1


class Recipe:
    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("text", type=Path)
        parser.add_argument("--shape", choices=SHAPES, default="small")
        parser.add_argument("--steps", type=int, default=2000)
        parser.add_argument("--lr", type=float, default=1e-3)
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--bf16", action="store_true")
        parser.add_argument("--compile", action="store_true")
        parser.add_argument("--evaluate", action="store_true", help="score and save at the end")
        self.args = parser.parse_args()
        self.shape, self.steps = SHAPES[self.args.shape], self.args.steps
        points = np.frombuffer(self.args.text.read_text().encode("utf-32-le"), np.uint32)
        characters, ids = np.unique(points, return_inverse=True)
        self.train, self.held_out = np.split(ids, [int(0.9 * len(ids))])
        self.vocab = self.shape.vocab or len(characters)
        self._rng = np.random.default_rng(0)
        self._started = 0.0

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        context = self.shape.context
        starts = self._rng.integers(len(self.train) - context, size=(self.shape.batch, 1))
        windows = self.train[starts + np.arange(context + 1)]
        return windows[:, :-1].copy(), windows[:, 1:].copy()

    def factor(self, done: int) -> float:
        if done < WARMUP:
            return (done + 1) / (WARMUP + 1)
        return 0.55 + 0.45 * math.cos(math.pi * (done - WARMUP) / max(1, self.steps - WARMUP))

    def first_update_done(self) -> None:
        """As in Plait's own figure, the update that compiles is not timed."""
        self._started = time.perf_counter()

    def last_update_done(self, **more: float) -> None:
        rate = (self.steps - 1) * self.shape.tokens / (time.perf_counter() - self._started)
        print(json.dumps({"tokens_per_second": rate, **more}))
