"""Tokens a second in steady state. Plait's are from the real command, logging to MLflow."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.peers.recipe import SHAPES
from benchmarks.timing import Bench, seconds


def small(bench: Bench) -> None:
    _against_peers(bench, "small", steps=150)


def wide(bench: Bench) -> None:
    _against_peers(bench, "wide", steps=10)


def matmul_rate(device: str = "cpu") -> float:
    """FLOPs a second on large square matrices: the limit for any of the contenders."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    x = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(seconds(lambda: float((x @ x)[0, 0]))() for _ in range(10))


def overrides_for(shape: str, steps: int) -> list[str]:
    sizes = SHAPES[shape]
    model = ("layers", "heads", "width", "context", "vocab")
    return [
        *(f"model.{key}={getattr(sizes, key) or 'null'}" for key in model),
        f"train.batch_size={sizes.batch}",
        f"train.steps={steps}",
        "train.eval_every=null",
    ]


def _against_peers(bench: Bench, shape: str, steps: int) -> None:
    def plait(*more: str) -> float:
        result = bench.plait(*overrides_for(shape, steps), "steps.bench=null", "cache=false", *more)
        return result["metrics"]["train/tokens_per_second"]

    def peer(name: str, *more: str) -> float:
        return bench.peer(name, "--shape", shape, "--steps", steps, *more)

    rates = bench.compare(
        f"Training the {shape} model, {steps} updates",
        "Tokens/s",
        {
            "Plait": plait,
            "Plait, train.compile=true": partial(plait, "train.compile=true"),
            "Plait, backend=xla": partial(plait, "backend=xla"),
            "torch.compile and fused AdamW": partial(peer, "torch_loop", "--compile"),
            "JAX and optax": partial(peer, "jax_loop"),
            "transformers' Trainer": partial(peer, "hf_trainer"),
            "Lightning": partial(peer, "lightning_loop"),
            "eager PyTorch": partial(peer, "torch_loop"),
        },
    )
    vocab = SHAPES[shape].vocab or len(set(bench.text.read_text()))
    reached, limit = rates["Plait"] * SHAPES[shape].flops_per_token(vocab), matmul_rate()
    print(f"\nPlait runs at {reached / limit:.0%} of the matmul rate of {limit / 1e9:.0f} GFLOP/s.")
