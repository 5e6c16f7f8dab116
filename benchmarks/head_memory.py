"""The peak memory of one update of GPT-2 small, with the head fused with its loss and without.

python benchmarks/head_memory.py [OVERRIDE ...]

On a CPU the run without needs 12 GB, and each takes a few minutes.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# Byte ids are among GPT-2's, and memory does not depend on which ids a batch has.
RUN = (
    "experiment=char_lm model=gpt2_small model.dropout=0 tokenizer=byte cluster=none "
    "train.batch_size=8 train.micro_batch_size=8 train.steps=1 train.schedule.warmup=0 "
    "train.eval_every=null steps.bench=null tracking.log_model=false hydra.run.dir=out"
)
_COMMAND = "import runpy; runpy.run_module('plait', run_name='__main__')"
_UNFUSED = "from plait.backends.traits import Traits; Traits.with_fused_heads = lambda _, g: g; "


def measure(program: str, overrides: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-c", program, "run", *RUN.split(), *overrides]
        variables = {**os.environ, "PLAIT_HOME": str(Path(folder, "home"))}
        subprocess.run(command, cwd=folder, env=variables, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "out", "result.json").read_text())["metrics"]


def main(overrides: list[str]) -> None:
    print("| Head | Loss | Predicted, GiB | Measured, GiB |\n|---|---|---|---|")
    peaks = []
    for name, program in (("fused", _COMMAND), ("not fused", _UNFUSED + _COMMAND)):
        metrics = measure(program, overrides)
        peaks.append(metrics["train/peak_memory_gb"])
        cells = f"{metrics['train/predicted_peak_memory_gb']:.2f} | {peaks[-1]:.2f}"
        print(f"| {name} | {metrics['train/loss']:.6f} | {cells} |", flush=True)
    print(f"\nFusing cuts the peak by {1 - peaks[0] / peaks[1]:.0%}.")


if __name__ == "__main__":
    main(sys.argv[1:])
