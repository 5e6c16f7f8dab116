"""GPT-2 small in bf16 on a GPU. It needs neither Ray, Hydra nor MLflow."""

from __future__ import annotations

import time
from functools import partial

from benchmarks.peers.recipe import SHAPES
from benchmarks.timing import Bench
from benchmarks.update import matmul_rate, open_gpt, step_on_noise


def compare(bench: Bench, shape: str = "gpt2", device: str = "cuda", steps: int = 60) -> None:
    sizes, vocab = SHAPES[shape], bench.vocab(shape)
    learner = open_gpt(sizes, vocab, device, "bf16", compiled=True)

    def own() -> float:
        for done in range(steps):
            outcome = step_on_noise(learner, sizes, vocab, done)
            if done % 10 == 0 or done == steps - 1:
                learner.backend.fetch(outcome.loss_sum)
            if done == 0:
                start = time.perf_counter()
        return (steps - 1) * sizes.tokens / (time.perf_counter() - start)

    flags = ("--shape", shape, "--steps", steps, "--device", device, "--compile")
    contenders = {"Plait": own, "torch.compile": partial(bench.peer, "torch_loop", *flags)}
    title = f"The {shape} model in bf16 on {learner.backend.device}"
    rates, limit = bench.compare(title, "Tokens/s", contenders), matmul_rate(device)
    utilisation = rates["Plait"] * sizes.flops_per_token(vocab) / limit
    print(f"\nMFU is {utilisation:.0%}, of a measured matmul rate of {limit / 1e12:.1f} TFLOP/s.")
