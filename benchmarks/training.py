"""Tokens a second in steady state. Plait's are from the real command, logging to MLflow."""

from __future__ import annotations

from functools import partial

from benchmarks.peers.recipe import SHAPES
from benchmarks.timing import Bench
from benchmarks.update import matmul_rate


def small(bench: Bench) -> None:
    _against_peers(bench, "small", steps=120)


def wide(bench: Bench) -> None:
    _against_peers(bench, "wide", steps=8)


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
    vocab = bench.vocab(shape)
    reached, limit = rates["Plait"] * SHAPES[shape].flops_per_token(vocab), matmul_rate()
    print(f"\nPlait runs at {reached / limit:.0%} of the matmul rate of {limit / 1e9:.0f} GFLOP/s.")
