"""Plait's update alone, with neither Ray, Hydra nor MLflow, and where its time goes."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import yaml

import plait
from benchmarks.peers.recipe import BETAS, DECAY, SHAPES, Shape
from benchmarks.timing import Bench, seconds
from plait.backends.choice import BackendChoice
from plait.backends.learner import Learner, Outcome
from plait.backends.selection import open_backend
from plait.ops.assembly import build_graph
from plait.ops.spec import ModelSpec
from plait.ops.types import Precision
from plait.ops.update import OptimizerSpec, build_update
from plait.services.processes import KEEP_FREED_MEMORY

_KINDS = {"Matmuls": "::mm", "Attention": "attention", "GELU": "gelu", "AdamW": "adamw"}


def open_gpt(
    shape: Shape, vocab: int, device: str, precision: Precision, *, compiled: bool
) -> Learner:
    template = (Path(plait.__file__).parent / "conf/model/gpt.yaml").read_text()
    # PyYAML reads 1e-5 as text.
    described = yaml.safe_load(re.sub(r"\b(\d)e-", r"\1.0e-", template))
    sizes = {key: size for key, size in asdict(shape).items() if size}
    spec = ModelSpec.model_validate(described | {**sizes, "vocab": vocab})
    graph = build_graph(spec, training=True, precision=precision)
    rule = OptimizerSpec.model_validate({"beta2": BETAS[1], "weight_decay": DECAY})
    update = build_update(graph, rule, 1.0, precision)
    backend = open_backend(BackendChoice.model_validate({"name": device}))
    arrays = graph.initial_arrays(0) | update.graph.initial_arrays(0)
    return backend.open_learner(update, arrays, compiled=compiled)


def step_on_noise(learner: Learner, shape: Shape, vocab: int, seed: int) -> Outcome:
    ids = np.random.default_rng(seed).integers(vocab, size=(shape.batch, shape.context + 1))
    return learner.step([{"tokens": ids[:, :-1], "targets": ids[:, 1:]}], 1e-4, seed)


def matmul_rate() -> float:
    """FLOPs a second on large square matrices: the limit for any of the contenders."""
    x = torch.randn(2048, 2048)
    return 2 * len(x) ** 3 / min(seconds(lambda: float((x @ x)[0, 0]))() for _ in range(10))


def profile(bench: Bench) -> None:
    """In a process that is started as a worker is."""
    print(bench.python("-m", __name__, bench.vocab("small"), **KEEP_FREED_MEMORY), end="")


def _print_shares(characters: int) -> None:
    print(f"\n### Shares of an update\n\n| Model | {' | '.join(_KINDS)} | The rest |")
    print("|---" * (len(_KINDS) + 2) + "|")
    for name, updates in (("small", 50), ("wide", 5)):
        shape = SHAPES[name]
        vocab = shape.vocab or characters
        learner = open_gpt(shape, vocab, "cpu", "fp32", compiled=False)
        step_on_noise(learner, shape, vocab, 0)
        # The profiler's records grow the heap, and operations would be charged for the new pages.
        torch.ones(400 * 2**20, dtype=torch.uint8)
        with torch.profiler.profile() as profiler, torch.profiler.record_function("Python"):
            for seed in range(updates):
                step_on_noise(learner, shape, vocab, seed)
        times = Counter(dict.fromkeys(_KINDS, 0.0))
        for event in profiler.key_averages():
            kind = next((kind for kind, word in _KINDS.items() if word in event.key), "rest")
            times[kind] += event.self_cpu_time_total
        print(f"| {name} | {' | '.join(f'{t / times.total():.0%}' for t in times.values())} |")


if __name__ == "__main__":
    _print_shares(int(sys.argv[1]))
