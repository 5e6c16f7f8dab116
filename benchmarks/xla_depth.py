"""What a user of `xla` waits for, and the peak memory, at 40 tiny layers against 4.

python benchmarks/xla_depth.py [--rounds N] [OVERRIDES ...]

Each figure is of a whole `plait run` of three updates and its scoring, with nothing cached.
Compiling is JAX's own account of tracing, lowering and XLA.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

RUN = (
    "backend=xla cluster=none tokenizer=byte model.width=32 model.context=32 train.batch_size=4 "
    "train.steps=3 train.schedule.warmup=0 data.validation_fraction=0.01"
)
DEPTHS = (4, 40)
_COMPILED = re.compile(r"Finished (?:tracing|jaxpr to MLIR|XLA compilation) .* in ([\d.]+) sec")


def measure(layers: int, overrides: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "plait", "run", *RUN.split(), *overrides]
        variables = os.environ | {
            "PLAIT_HOME": f"{folder}/home",
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled",
            "JAX_LOG_COMPILES": "1",
        }
        log, start = Path(folder, "log"), time.perf_counter()
        with log.open("w") as out:
            process = subprocess.Popen(
                [*command, f"model.layers={layers}"],
                cwd=folder,
                env=variables,
                stdout=out,
                stderr=out,
            )
            _, status, usage = os.wait4(process.pid, 0)
        seconds, text = time.perf_counter() - start, log.read_text()
    if status:
        raise RuntimeError(f"the run of {layers} layers failed:\n{text[-2000:]}")
    return {
        "Seconds": seconds,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "Seconds of compiling": sum(map(float, _COMPILED.findall(text))),
        "Peak memory, MiB": usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [[measure(layers, args.overrides) for layers in DEPTHS] for _ in range(args.rounds)]
    print(f"| | {DEPTHS[0]} layers | {DEPTHS[1]} layers | Ratio |\n|---|---|---|---|")
    for name in rounds[0][0]:
        few, many = (statistics.median(r[name] for r in runs) for runs in zip(*rounds, strict=True))
        print(f"| {name} | {few:,.1f} | {many:,.1f} | {many / few:.2f} |")


if __name__ == "__main__":
    main()
