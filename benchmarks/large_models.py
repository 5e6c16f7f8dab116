"""Memory, disk and pauses with large models, through the real command.

python -m benchmarks.large_models [lora] [fsdp] [stall]
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

GB = 1e9
TEXT = "the quick brown fox jumps over the lazy dog.\n" * 30
SHORT = "data.path=text.txt train.schedule.warmup=0 train.eval_every=0 train.log_every=1"
LORA = f"experiment=lora model.source=llama {SHORT} train.precision=bf16 train.steps=2"
LORA += " train.batch_size=1 train.context=16 data.validation_fraction=0.02"
GPT = f"experiment=char_lm {SHORT} model.layers=24 model.width=1024 model.heads=16"
GPT += " model.context=32 train.batch_size=2 train.compile=false steps.bench=null"
GPT += " tracking.log_model=false checkpoint.keep=1"

_TIMED_PAUSES = """
import time
from plait.pipelines.training.loop import Loop

def timed(loop, *arguments, checkpoint=Loop._checkpoint, **options):
    start = time.perf_counter()
    checkpoint(loop, *arguments, **options)
    with open("pauses.txt", "a") as file:
        print(time.perf_counter() - start, file=file)

def stamped(loop, *arguments, update=Loop._update):
    with open("updates.txt", "a") as file:
        print(time.perf_counter(), file=file)
    update(loop, *arguments)

Loop._checkpoint, Loop._update = timed, stamped
"""


class Peaks(NamedTuple):
    """Resident bytes."""

    largest: list[int]
    """Each process's own peak, the largest first."""
    together: int


def watch(folder: Path, *arguments: str) -> Peaks:
    """Run Python. The kernel keeps each process's peak, and their sum is sampled."""
    variables = {"PLAIT_HOME": str(folder / "home"), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, *arguments]
    root = psutil.Popen(command, cwd=folder, env=os.environ | variables, stdout=sys.stderr)
    peaks, together = dict[int, int](), 0
    while root.poll() is None:
        now = 0
        with suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with suppress(OSError, KeyError):
                    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    sizes = {x.split(":")[0]: int(x.split()[1]) * 1024 for x in lines if "kB" in x}
                    peaks[process.pid] = max(peaks.get(process.pid, 0), sizes["VmHWM"])
                    now += sizes["VmRSS"]
        together = max(together, now)
        time.sleep(0.2)
    if root.returncode:
        raise subprocess.CalledProcessError(root.returncode, command)
    return Peaks(sorted(peaks.values(), reverse=True), together)


def plait(folder: Path, *overrides: str) -> Peaks:
    return watch(folder, "-m", "plait", "run", "hydra.run.dir=out", *" ".join(overrides).split())


def room_taken(folder: Path) -> int:
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def lora(folder: Path) -> None:
    watch(folder, "-m", "benchmarks.peers.peft_lora", "write")
    size = room_taken(folder / "llama")
    print(f"LoRA on {size / GB:.2f} GB of bf16 weights\n\n| | Largest process, GB | All, GB |")
    print("|---|---|---|")
    first = plait(folder, LORA)
    before = room_taken(folder / "home")
    second = plait(folder, LORA, "seed=2")
    added = room_taken(folder / "home") - before
    peer = watch(folder, "-m", "benchmarks.peers.peft_lora", "train")
    for name, peaks in {"Plait, importing": first, "Plait": second, "PEFT": peer}.items():
        print(f"| {name} | {peaks.largest[0] / GB:.2f} | {peaks.together / GB:.2f} |")
    print(f"\nPLAIT_HOME: {before / GB:.2f} GB, and {added / 1e6:.1f} MB more for a second LoRA")


def fsdp(folder: Path) -> None:
    """Each run trains through a checkpoint's write. The second goes on from the first."""
    print("| Workers | Peak of each, GB | When resuming, GB |\n|---|---|---|")
    for workers in (1, 2):
        run = f"{GPT} checkpoint.every=2 train.workers={workers} train.strategy=fsdp cache=false"
        fresh = plait(folder, run, "train.steps=3")
        saved = json.loads((folder / "out/result.json").read_text())["steps"]["train"]["path"]
        resumed = plait(folder, run, f"train.steps=5 checkpoint.resume={saved}")
        cells = (", ".join(f"{n / GB:.2f}" for n in p.largest[:workers]) for p in (fresh, resumed))
        print(f"| {workers} | {' | '.join(cells)} |", flush=True)
        watch(folder, "-m", "plait", "cache", "prune", "--models")


def stall(folder: Path) -> None:
    """The write shares the cores with the updates after it, so their delay is counted too."""
    every = 6
    (folder / "timed.py").write_text(_TIMED_PAUSES)
    run = f"{GPT} cluster=none imports=[timed] checkpoint.every={every} train.steps={3 * every}"
    plait(folder, run)
    pauses, starts = (
        [float(line) for line in (folder / name).read_text().split()]
        for name in ("pauses.txt", "updates.txt")
    )
    usual = (starts[every - 1] - starts[1]) / (every - 2)
    lost = (starts[-1] - starts[every - 1] - usual * (len(starts) - every)) / len(pauses)
    print(
        f"A checkpoint pauses training for {statistics.median(pauses):.2f} s "
        f"({min(pauses):.2f} to {max(pauses):.2f}), and costs {lost:.2f} s in all. "
        f"An update takes {usual:.2f} s."
    )


def main(names: list[str]) -> None:
    for benchmark in (lora, fsdp, stall):
        if benchmark.__name__ in names or not names:
            with TemporaryDirectory(prefix="plait-bench-") as folder:
                Path(folder, "text.txt").write_text(TEXT)
                benchmark(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
