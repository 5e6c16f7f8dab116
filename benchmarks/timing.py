"""Interleaved timing, and the processes that are timed."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers.recipe import SHAPES
from plait.services.privacy import NO_TELEMETRY

Contenders = Mapping[str, Callable[[], float]]
ROOT = Path(__file__).parents[1]


def environment(folder: Path) -> dict[str, str]:
    """For a process that imports this checkout, and keeps its runs in `folder`."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **NO_TELEMETRY, "PYTHONPATH": paths, "PLAIT_HOME": str(folder / "home")}


@dataclass(frozen=True)
class Bench:
    folder: Path
    """Scratch space, and the current folder of all that is timed."""
    text: Path
    rounds: int
    rehearsal: bool = False
    """Whether the CPU and tiny models stand in for a GPU's."""

    @property
    def env(self) -> dict[str, str]:
        return environment(self.folder)

    def vocab(self, shape: str) -> int:
        return SHAPES[shape].vocab or len(set(self.text.read_text()))

    def python(self, *arguments: object, **variables: str) -> str:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env | variables, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def plait(self, *overrides: str) -> dict[str, Any]:
        """The real command, for `char_lm` on the text."""
        fixed = ("experiment=char_lm", f"data.path={self.text}")
        self.python(
            "-m", "plait", "run", *fixed, "hydra.run.dir=out", "hydra.sweep.dir=out", *overrides
        )
        return json.loads((self.folder / "out/result.json").read_text())

    def peer(self, name: str, *arguments: object) -> dict[str, float]:
        """Its `tokens_per_second`, and on a GPU its `peak_memory_gb`."""
        lines = self.python("-m", f"benchmarks.peers.{name}", self.text, *arguments).splitlines()
        return next(json.loads(x) for x in lines if "tokens_per_second" in x)

    def compare(self, title: str, unit: str, contenders: Contenders) -> dict[str, float]:
        """Print each median, and its speed against the last contender's in the same round."""
        figures: dict[str, list[float]] = {name: [] for name in contenders}
        for round in range(self.rounds):
            for name in list(contenders)[:: -1 if round % 2 else 1]:
                figures[name].append(contenders[name]())
        *_, (baseline, reference) = figures.items()
        print(
            f"\n### {title}\n\n| | {unit} | Speed against {baseline} | Range |\n|---|---|---|---|"
        )
        for name, own in figures.items():
            pairs = zip(own, reference, strict=True)
            ratios = [b / a if unit == "Seconds" else a / b for a, b in pairs]
            middle = f"{statistics.median(own):,.{2 if max(own) < 100 else 0}f}"
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {name} | {middle} | {statistics.median(ratios):.2f} | {spread} |", flush=True)
        return {name: statistics.median(own) for name, own in figures.items()}


def seconds(
    work: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> Callable[[], float]:
    def timed() -> float:
        start = clock()
        work()
        return clock() - start

    return timed
