"""Predicted against measured peak memory, for a few updates of real training runs.

python benchmarks/training_memory.py [NAME ...]
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

BRIEF = "train.steps=3 train.schedule.warmup=0 train.eval_every=0 steps.bench=null"
TEXT = "tokenizer=byte model.layers=6 model.context=256"
RUNS = {
    "gpt": f"{TEXT} model.width=384 model.heads=6 train.batch_size=16",
    "llama": f"model=llama {TEXT} model.width=512 model.heads=8 model.kv_heads=2 "
    "train.batch_size=8 train.activation_checkpointing=true",
    "resnet": "experiment=digits model.width=64 train.batch_size=1024",
    "gpt-ddp": f"{TEXT} model.width=384 model.heads=6 train.batch_size=16 train.workers=2",
    "gpt-fsdp": f"{TEXT} model.width=384 model.heads=6 train.batch_size=16 train.workers=2 "
    "train.strategy=fsdp",
}


def measure(overrides: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "plait", "run", *overrides.split(), *BRIEF.split()]
        variables = {**os.environ, "PLAIT_HOME": str(Path(folder, "home"))}
        subprocess.run(
            [*command, "hydra.run.dir=out"],
            cwd=folder,
            env=variables,
            stdout=sys.stderr,
            check=True,
        )
        return json.loads(Path(folder, "out", "result.json").read_text())["metrics"]


def main(names: list[str]) -> None:
    print("| Run | Parameters | Predicted, MiB | Measured, MiB | Measured / predicted |")
    print("|---|---|---|---|---|")
    for name in names or RUNS:
        metrics = measure(RUNS[name])
        predicted = 1024 * metrics["train/predicted_peak_memory_gb"]
        measured = 1024 * metrics["train/peak_memory_gb"]
        cells = f"{predicted:,.0f} | {measured:,.0f} | {measured / predicted:.2f}"
        print(f"| `{name}` | {metrics['model/parameters']:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
