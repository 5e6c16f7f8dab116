"""The real command on a GPU, against its peers. Each run is long enough for `auto` to decide."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from benchmarks.timing import Bench, seconds
from benchmarks.training import Figures, peer, plait, race

BF16 = "train.precision=bf16"


def gpu_gpt2(bench: Bench) -> None:
    own, other = _on_device(bench, "gpt2", steps=500)
    compiled = partial(other, "torch_loop", "--bf16", "--compile")
    _race(bench, "GPT-2 small in bf16", {"Plait": partial(own, BF16), "torch.compile": compiled})


def gpu_llama(bench: Bench) -> None:
    own, other = _on_device(bench, "llama", steps=400)
    trainer = partial(other, "hf_trainer", "--bf16", "--steps", "3" if bench.rehearsal else "40")
    _race(bench, "A 1.1B Llama in bf16", {"Plait": partial(own, BF16), "transformers": trainer})


def gpu_small(bench: Bench) -> None:
    own, other = _on_device(bench, "small", steps=2000)
    captured = {
        "Plait, backend.cuda_graph=true": partial(own, "backend.cuda_graph=true"),
        "Plait, compiled too": partial(own, "backend.cuda_graph=true", "train.compile=true"),
    }
    contenders = {"Plait": own, **({} if bench.rehearsal else captured)}
    _race(bench, "char_lm", {**contenders, "eager PyTorch": partial(other, "torch_loop")})


def gpu_xla(bench: Bench) -> None:
    own, _ = _on_device(bench, "gpt2", steps=500)
    xla = partial(own, BF16, "backend=xla", f"backend.device={'cpu' if bench.rehearsal else 'gpu'}")
    _race(bench, "GPT-2 small in bf16", {"Plait, xla": xla, "Plait, cuda": partial(own, BF16)})


def gpu_sweep(bench: Bench) -> None:
    grid = ["-m", "seed=range(16)", "cache=false", "backend=cuda"]
    if bench.rehearsal:
        tiny = (
            "model.layers=1",
            "model.width=16",
            "train.steps=3",
            "data.validation_fraction=0.002",
        )
        grid[-1:] = ("cluster=none", *tiny)
    whole = [f"+steps.{step}.resources.gpus=1" for step in ("train", "bench")]
    contenders = {
        "Sharing the GPU": seconds(partial(bench.plait, *grid)),
        "one trial at a time": seconds(partial(bench.plait, *grid, *whole)),
    }
    title = "16 trials of char_lm" + " (a rehearsal on the CPU)" * bench.rehearsal
    bench.compare(title, "Seconds", contenders)


def _on_device(
    bench: Bench, shape: str, steps: int
) -> tuple[Callable[..., Figures], Callable[..., Figures]]:
    """Plait, which takes more overrides, and a peer, which takes its name and more flags."""
    device, settings = "cuda", ["backend=cuda"]
    if bench.rehearsal:
        shape, steps, device = shape if shape == "small" else f"tiny_{shape}", 3, "cpu"
        settings = ["cluster=none", "train.peak_tflops=0.1"]

    def other(name: str, *flags: str) -> Figures:
        return peer(bench, shape, steps, name, "--device", device, *flags)

    return partial(plait, bench, shape, steps, *settings), other


def _race(bench: Bench, title: str, contenders: dict[str, Callable[[], Figures]]) -> None:
    """A peer does the same matmuls as the first contender, so its MFU follows from its speed."""
    figures = race(bench, title + " (a rehearsal on the CPU)" * bench.rehearsal, contenders)
    first, *_, last = figures.values()
    print("\n| | MFU | Peak memory, GiB | Against the last row's |\n|---|---|---|---|")
    for name, own in figures.items():
        mfu = first.get("mfu", 0) * own["median"] / first["tokens_per_second"]
        peak, theirs = own.get("peak_memory_gb"), last.get("peak_memory_gb")
        cells = (
            mfu and f"{mfu:.1%}",
            peak and f"{peak:.2f}",
            peak and theirs and f"{peak / theirs:.2f}",
        )
        print(f"| {name} | {' | '.join(cell or 'not known' for cell in cells)} |", flush=True)
