"""Plait against its peers. It prints Markdown tables, and needs the machine to itself."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from benchmarks.timing import Bench

ROWS = {
    "defaults": "training",
    "small": "training",
    "wide": "training",
    "busy": "training",
    "profile": "update",
    "whole": "commands",
    "sweep": "commands",
    "launch": "commands",
    "steps": "commands",
    "distilgpt2": "inference",
    "batched": "inference",
    "kernels": "kernels",
    "editor": "editor",
}
DATA_ROWS = {"likelihoods": "inference"}
GPU_ROWS = dict.fromkeys(
    ("gpu_gpt2", "gpu_llama", "gpu_small", "gpu_xla", "gpu_sweep"), "accelerator"
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    rows = f"by default all of: {', '.join(ROWS)}; with a GPU: {', '.join(GPU_ROWS)}"
    rows += f"; with PLAIT_TEST_DATA: {', '.join(DATA_ROWS)}"
    parser.add_argument("rows", nargs="*", help=rows)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", type=Path, help="by default Python's help topics")
    parser.add_argument("--rehearse", action="store_true", help="run GPU rows tiny, on the CPU")
    args = parser.parse_args()
    modules = ROWS | DATA_ROWS | GPU_ROWS
    if unknown := set(args.rows) - modules.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}")
    with TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        content = args.text.read_text() if args.text else "\n".join(topics.values())
        text.write_bytes(content.encode("ascii", "ignore"))
        bench = Bench(Path(folder), text, args.rounds, args.rehearse)
        for row in args.rows or ROWS:
            getattr(importlib.import_module(f"benchmarks.{modules[row]}"), row)(bench)


if __name__ == "__main__":
    main()
