"""GPT-2 small in bf16 on a GPU. It needs neither Ray, Hydra nor MLflow."""

from __future__ import annotations

import re
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import yaml

import plait
from benchmarks.peers.recipe import BETAS, DECAY, SHAPES
from benchmarks.timing import Bench
from benchmarks.training import matmul_rate
from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend, open_learner
from plait.ops.assembly import build_graph
from plait.ops.spec import ModelSpec
from plait.ops.update import OptimizerSpec, build_update


def compare(bench: Bench, shape: str = "gpt2", device: str = "cuda", steps: int = 60) -> None:
    sizes = SHAPES[shape]
    vocab = sizes.vocab or len(set(bench.text.read_text()))
    template = (Path(plait.__file__).parent / "conf/model/gpt.yaml").read_text()
    # PyYAML reads 1e-5 as text.
    described = yaml.safe_load(re.sub(r"\b(\d)e-", r"\1.0e-", template))
    spec = ModelSpec.model_validate(described | asdict(sizes) | {"vocab": vocab})
    graph = build_graph(spec, training=True, precision="bf16")
    rule = {"beta2": BETAS[1], "weight_decay": DECAY}
    update = build_update(graph, OptimizerSpec.model_validate(rule), 1.0, "bf16")
    backend = open_backend(BackendChoice.model_validate({"name": device}))
    arrays = graph.initial_arrays(0) | update.graph.initial_arrays(0)
    learner = open_learner(backend, graph, update, arrays, compiled=True)
    batches = np.random.default_rng(0).integers(vocab, size=(steps, sizes.batch, sizes.context + 1))

    def own() -> float:
        for done, ids in enumerate(batches):
            outcome = learner.step([{"tokens": ids[:, :-1], "targets": ids[:, 1:]}], 1e-4, done)
            if done % 10 == 0 or done == steps - 1:
                backend.fetch(outcome.loss_sum)
            if done == 0:
                start = time.perf_counter()
        return (steps - 1) * sizes.tokens / (time.perf_counter() - start)

    flags = ("--shape", shape, "--steps", steps, "--device", device, "--compile")
    contenders = {"Plait": own, "torch.compile": partial(bench.peer, "torch_loop", *flags)}
    rates = bench.compare(f"The {shape} model in bf16 on {backend.device}", "Tokens/s", contenders)
    limit = matmul_rate(device)
    utilisation = rates["Plait"] * sizes.flops_per_token(vocab) / limit
    print(f"\nMFU is {utilisation:.0%}, of a measured matmul rate of {limit / 1e12:.1f} TFLOP/s.")
