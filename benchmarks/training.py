"""Tokens a second in steady state. Plait's are from the real command, logging to MLflow."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.peers.recipe import SHAPES
from benchmarks.timing import Bench
from benchmarks.update import matmul_rate
from plait.services.environment import environment

Figures = dict[str, float]
_STEPS = {"small": 200, "wide": 12}


def defaults(bench: Bench) -> None:
    """Both models, with no setting for speed, against the eager loop alone."""
    for shape, steps in _STEPS.items():
        contenders = {
            "Plait": partial(plait, bench, shape, steps),
            "eager PyTorch": partial(peer, bench, shape, steps, "torch_loop"),
        }
        race(bench, f"Training the {shape} model, {steps} updates", contenders)


def busy(bench: Bench) -> None:
    """A tiny model while another program takes a core, against OpenMP's own default."""
    tiny = ("model.layers=1", "model.width=32", "model.context=16", "cluster=none")

    def run(**variables: str) -> Figures:
        with environment(variables):
            return plait(bench, "small", 150, *tiny)

    contenders = {"Plait": run, "OpenMP's default": partial(run, GOMP_SPINCOUNT="300000")}
    with subprocess.Popen(
        [sys.executable, "-c", "while True: pass"], start_new_session=True
    ) as hog:
        try:
            race(bench, "Training a tiny model beside a busy core", contenders)
        finally:
            hog.kill()


def small(bench: Bench) -> None:
    _against_peers(bench, "small")


def wide(bench: Bench) -> None:
    _against_peers(bench, "wide")


def overrides_for(shape: str, steps: int) -> list[str]:
    sizes = SHAPES[shape]
    model = ("layers", "heads", "width", "context", "vocab")
    llama = ("model=llama", f"model.kv_heads={sizes.kv_heads}", f"model.hidden={sizes.hidden}")
    return [
        *((*llama, "model.tied=false") if sizes.kv_heads else ()),
        *(f"model.{key}={getattr(sizes, key) or 'null'}" for key in model),
        f"train.batch_size={sizes.batch}",
        f"train.steps={steps}",
        "train.eval_every=null",
    ]


def plait(bench: Bench, shape: str, steps: int, *more: str) -> Figures:
    """Its `train/` metrics, named as a peer's are. The store is then emptied, to spare the disk."""
    unscored = ("steps.bench=null", "tracking.log_model=false", "store=trained")
    metrics = bench.plait(*overrides_for(shape, steps), *unscored, *more)["metrics"]
    shutil.rmtree(bench.folder / "trained")
    return {name.removeprefix("train/"): value for name, value in metrics.items()}


def peer(bench: Bench, shape: str, steps: int, name: str, *more: str) -> Figures:
    return bench.peer(name, "--shape", shape, "--steps", steps, *more)


def race(
    bench: Bench, title: str, contenders: Mapping[str, Callable[[], Figures]]
) -> dict[str, Figures]:
    """Print their speeds. Gives each one's last figures, with its median speed."""
    last: dict[str, Figures] = {}

    def rate(name: str) -> float:
        last[name] = contenders[name]()
        return last[name]["tokens_per_second"]

    rates = bench.compare(title, "Tokens/s", {name: partial(rate, name) for name in contenders})
    return {name: {**last[name], "median": rates[name]} for name in contenders}


def _against_peers(bench: Bench, shape: str) -> None:
    own, other = (partial(run, bench, shape, _STEPS[shape]) for run in (plait, peer))
    figures = race(
        bench,
        f"Training the {shape} model, {_STEPS[shape]} updates",
        {
            "Plait": own,
            "Plait, cluster=none": partial(own, "cluster=none"),
            "Plait, train.compile=true": partial(own, "train.compile=true"),
            "Plait, backend=xla": partial(own, "backend=xla"),
            "torch.compile and fused AdamW": partial(other, "torch_loop", "--compile"),
            "JAX and optax": partial(other, "jax_loop"),
            "transformers' Trainer": partial(other, "hf_trainer"),
            "Lightning": partial(other, "lightning_loop"),
            "eager PyTorch": partial(other, "torch_loop"),
        },
    )
    reached = figures["Plait"]["median"] * SHAPES[shape].flops_per_token(bench.vocab(shape))
    limit = matmul_rate()
    print(f"\nPlait runs at {reached / limit:.0%} of the matmul rate of {limit / 1e9:.0f} GFLOP/s.")
