"""Checks `cuda` and `xla` on this machine's GPU, and prints a table. It fails if any row does.

It runs several commands at once, and ends those that are still running at its time limit.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from benchmarks.timing import ROOT, environment
from benchmarks.training_memory import BRIEF, RUNS

EXPERIMENTS = (
    "mixtral", "llama", "digits", "digits_vit", "audio", "hawkes", "quickstart", "diffusion",
    "digits_hebbian", "digits_lbfgs",
)  # fmt: skip
RANDOM = ("diffusion", "hawkes")
"""Each device draws its own noise or simulated data, so these need only finish."""
SHORT = "train.steps=4 train.eval_every=0"
CHAR_LM = "experiment=char_lm train.steps=20 train.eval_every=0 data.validation_fraction=0.005"
DOCUMENTED_LOSS, LOSS_SPREAD = 1.894, 0.02
"""Of the whole recipe on Tiny Shakespeare. Rounding grows over its 2,000 updates."""
ROUNDING = 1e-4
MOST_MEMORY = 1.25
"""Of the prediction. `train.micro_batch_size=auto` leaves that much room."""

Finding = tuple[bool | None, str]
"""Whether a check passed, or None if it only reports; and what it saw."""
Check = Callable[[], Finding]


class CommandFailed(Exception):
    """Its last words."""


@dataclass(frozen=True)
class Machine:
    """Runs commands until a deadline, each in a folder of its own."""

    folder: Path
    deadline: float

    def python(self, *arguments: str, cwd: Path | None = None) -> str:
        """What it printed."""
        scratch = cwd if cwd not in (None, ROOT) else Path(mkdtemp(dir=self.folder))
        # Left alone, JAX takes most of the GPU's memory, and each process all of the cores.
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}
        variables = environment(scratch) | shared | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if time.monotonic() >= self.deadline:
            raise CommandFailed("not started: the time is up")
        with (log := scratch / "log.txt").open("w") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=cwd or scratch, env=variables, **options)
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise CommandFailed(f"{log.read_text()}\nended: the time is up") from None
        if status:
            raise CommandFailed(log.read_text())
        return log.read_text()

    def run(self, overrides: str, *more: str) -> dict[str, Any]:
        """The result of `plait run`, without Ray unless the overrides ask for it."""
        folder = Path(mkdtemp(dir=self.folder))
        fixed = ("cluster=none", "hydra.run.dir=out", "tracking.log_model=false")
        self.python("-m", "plait", "run", *fixed, *overrides.split(), *more, cwd=folder)
        return json.loads((folder / "out/result.json").read_text())


def command(machine: Machine, *arguments: str) -> Finding:
    return True, " ".join(machine.python("-m", *arguments, cwd=ROOT).splitlines()[-1].split())


def agree(machine: Machine, shared: str, reference: str, own: str) -> Finding:
    return _close(machine.run(f"{shared} {own}"), machine.run(f"{shared} {reference}"))


def finishes(machine: Machine, overrides: str) -> Finding:
    loss = _loss(machine.run(overrides))
    return math.isfinite(loss), f"loss {loss:.4f}"


def documented_loss(machine: Machine, overrides: str, text: Path | None, *, cut: bool) -> Finding:
    if not text:
        return None, "not run: give --text"
    recipe = f"{CHAR_LM if cut else 'experiment=char_lm'} {overrides}"
    loss = _loss(machine.run(recipe, f"data.path={text}"))
    verdict = None if cut else abs(loss - DOCUMENTED_LOSS) <= LOSS_SPREAD
    return verdict, f"{loss:.4f}{', cut short' * cut}; documented {DOCUMENTED_LOSS}"


def crosses_to_cpu(machine: Machine, device: str) -> Finding:
    half = machine.run(f"{CHAR_LM} {device} train.steps=10 train.schedule.steps=20")
    whole = f"{CHAR_LM} train.schedule.steps=20"
    resumed = machine.run(whole, f"checkpoint.resume={half['steps']['train']['path']}")
    return _close(resumed, machine.run(whole))


def same_bits(machine: Machine, overrides: str) -> Finding:
    results = (machine.run(f"{CHAR_LM} model.dropout=0.1 {overrides}") for _ in range(2))
    first, second = (Path(r["steps"]["train"]["path"], "model.safetensors") for r in results)
    return None, "yes" if first.read_bytes() == second.read_bytes() else "no"


def memory(machine: Machine, overrides: str, *, judged: bool) -> Finding:
    metrics = machine.run(f"{overrides} {BRIEF}")["metrics"]
    measured, predicted = (1024 * metrics[f"train/{x}peak_memory_gb"] for x in ("", "predicted_"))
    ratio = measured / predicted
    seen = f"{measured:,.0f} MiB, which is {ratio:.2f} of the prediction"
    return ratio <= MOST_MEMORY if judged else None, seen


def _loss(result: dict[str, Any]) -> float:
    return result["metrics"].get("validation/loss", result["metrics"]["train/loss"])


def _close(found: dict[str, Any], expected: dict[str, Any]) -> Finding:
    loss, wanted = _loss(found), _loss(expected)
    return math.isclose(loss, wanted, rel_tol=ROUNDING), f"loss {loss:.6f} against {wanted:.6f}"


def checks(machine: Machine, text: Path | None, *, rehearsal: bool) -> Iterator[tuple[str, Check]]:
    """The longest come first. In a rehearsal, `cpu` and `xla` on the CPU stand for the GPU's."""
    torch, kind = ("cpu", "cpu") if rehearsal else ("cuda", "gpu")
    cuda, bf16 = f"backend={torch}", "train.precision=bf16"
    devices = {torch: cuda, "xla": f"backend=xla backend.device={kind}"}

    def check(function: Callable[..., Finding], *arguments: Any, **options: bool) -> Check:
        return partial(function, machine, *arguments, **options)

    for name, workers in ((f"xla:{kind}", "4"), (torch, "2")):
        chosen = (
            ["tests/backends/test_learners.py"] if rehearsal else ["tests/backends", "-n", workers]
        )
        tests = ("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen, "-k", name)
        yield f"`tests/backends` on {name}", check(command, *tests)
    for name in reversed(devices):
        verify = ("plait", "doctor", "--verify", "--backend", name)
        yield f"`doctor --verify` on {name}", check(command, *verify)
    compiled, captured = "train.compile=true", "backend.cuda_graph=true"
    noisy = f"{CHAR_LM} {cuda} model.dropout=0.1"
    yield "Compiled, against eager", check(agree, f"{CHAR_LM} {cuda} model=llama", "", compiled)
    if not rehearsal:
        yield "A CUDA graph, against none", check(agree, noisy, "", captured)
        both = f"{CHAR_LM} {cuda} model=llama"
        yield "A CUDA graph, compiled", check(agree, both, "", f"{captured} {compiled}")
    for precision in ("fp32", "bf16"):
        for name, device in devices.items():
            own = f"{device} train.precision={precision}"
            loss = check(documented_loss, own, text, cut=rehearsal)
            yield f"`char_lm` on {name} in {precision}", loss
    repeated = {**devices, f"{torch}, compiled in bf16": f"{cuda} {compiled} {bf16}"}
    for name, device in repeated.items():
        yield f"The same bits twice on {name}", check(same_bits, device)
    for name, device in devices.items():
        yield f"A checkpoint from {name} to cpu", check(crosses_to_cpu, device)
    yield f"Through Ray on {torch}", check(agree, SHORT, "", f"{cuda} cluster=local")
    for experiment in EXPERIMENTS:
        short = f"experiment={experiment} {SHORT}"
        for name, device in devices.items():
            random, title = experiment in RANDOM, f"`{experiment}` on {name}"
            alone = check(finishes, f"{short} {device}")
            yield title, alone if random else check(agree, short, "", device)
    runs = {name: RUNS[name] for name in ("gpt", "llama", "resnet")}
    for name, overrides in {**runs, "gpt in bf16": f"{RUNS['gpt']} {bf16}"}.items():
        yield f"Memory of {name}", check(memory, f"{overrides} {cuda}", judged=not rehearsal)


def attempt(title: str, check: Check) -> tuple[bool | None, str]:
    """The verdict, and the table's row. All that a failed command said goes to stderr."""
    start = time.monotonic()
    try:
        passed, seen = check()
    except CommandFailed as failure:
        lines = str(failure).strip().splitlines() or ["it said nothing"]
        print(f"\n{title}:", *lines[-60:], sep="\n  ", file=sys.stderr, flush=True)
        passed, seen = False, lines[-1][:160].replace("|", "/")
    verdict = {True: "ok", False: "FAILED", None: ""}[passed]
    return passed, f"| {title} | {verdict} | {seen} | {time.monotonic() - start:.0f} |"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.device_check", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="run the rows whose titles hold one of these words")
    add("--text", type=Path, help="Tiny Shakespeare, for char_lm's documented loss")
    add("--jobs", type=int, default=max(1, (os.cpu_count() or 1) - 4), help="rows at once")
    add("--seconds", type=float, default=520, help="the time limit (default: 520)")
    add("--rehearse", action="store_true", help="run it shortened, on the CPU")
    args = parser.parse_args()
    text = args.text and args.text.resolve()
    with TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        machine = Machine(Path(folder), time.monotonic() + args.seconds)
        chosen = [
            pool.submit(attempt, title, check)
            for title, check in checks(machine, text, rehearsal=args.rehearse)
            if not args.only or any(word in title for word in args.only)
        ]
        if not chosen:
            parser.error("no row's title holds any of those words")
        verdicts, rows = zip(*(future.result() for future in chosen), strict=True)
    print("\n| Check | Verdict | Seen | Seconds |\n|---|---|---|---|", *rows, sep="\n")
    return int(False in verdicts)


if __name__ == "__main__":
    sys.exit(main())
