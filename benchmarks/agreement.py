"""What transformers makes of a model: its perplexity on a text, and its greedy text beside Plait's.

python -m benchmarks.agreement TEXT CONTEXT MODEL [MODEL ...]
"""

from __future__ import annotations

import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT, TOKENS = "The capital of France is", 40


@torch.no_grad()
def perplexity(model: Any, ids: torch.Tensor, context: int) -> float:
    """Every token but the first is scored once, in consecutive windows."""
    total = 0.0
    for inputs, targets in zip(ids[:-1].split(context), ids[1:].split(context), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    return math.exp(total / (len(ids) - 1))


def main(text: str, context: str, *names: str) -> None:
    print("| Model | Targets | Perplexity | Same text on cpu | On xla |\n|---|---|---|---|---|")
    for name in names:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = torch.tensor(tokenizer.encode(Path(text).read_text("utf-8")))
        prompt = torch.tensor([tokenizer.encode(PROMPT)])
        written = model.generate(prompt, max_new_tokens=TOKENS, do_sample=False)[0]
        theirs = tokenizer.decode(written, skip_special_tokens=True) + "\n"
        command = [sys.executable, "-m", "plait", "generate", name, "--prompt", PROMPT]
        command += ["--max-tokens", str(TOKENS), "--backend"]
        cpu, xla = (
            subprocess.check_output([*command, backend], text=True) == theirs
            for backend in ("cpu", "xla")
        )
        score = perplexity(model, ids, int(context))
        print(f"| {name} | {len(ids) - 1:,} | {score:.3f} | {cpu} | {xla} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
