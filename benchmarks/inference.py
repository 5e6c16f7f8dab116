"""Scoring and generating, each against the library that people would use."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.agreement import perplexity
from benchmarks.timing import Bench, seconds
from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend
from plait.pipelines.artifacts import Artifact
from plait.pipelines.building.locating import locate
from plait.pipelines.context import Context
from plait.pipelines.inference.generation import Sampling, Writer
from plait.pipelines.step import find_step

MODEL = "distilbert/distilgpt2"


def _run(bench: Bench, op: str, config: dict[str, Any], **inputs: Artifact) -> Artifact:
    """A step as a plain function, so that Ray's start is not in the figure."""
    output = Path(mkdtemp(dir=bench.folder))
    return Artifact(output, find_step(op)(**config).run(Context(output=output), **inputs))


def distilgpt2(bench: Bench) -> None:
    (short := bench.folder / "short.txt").write_text(bench.text.read_text()[:20_000])
    model = _run(bench, "model.build", {"source": MODEL})
    data = _run(bench, "data.huggingface", {"path": str(short), "validation_fraction": 1})
    tokens = _run(bench, "tokenizer.encode", {}, data=data, tokenizer=model)
    source = locate(str(model.path))
    ids = torch.tensor(source.codec.encode([short.read_text()])[0])

    def score() -> None:
        perplexity(AutoModelForCausalLM.from_pretrained(MODEL), ids, 256)

    plait = partial(_run, bench, "bench.evaluate", {"context": 256}, model=model, data=tokens)
    contenders = {"Plait": seconds(plait), "transformers": seconds(score)}
    bench.compare("distilgpt2's perplexity on 20,000 characters", "Seconds", contenders)

    backend, arrays = open_backend(BackendChoice()), source.weights(model.type)
    writer = Writer(model.type, arrays, source.codec, backend, Sampling(max_tokens=100))
    theirs, prompt = AutoModelForCausalLM.from_pretrained(MODEL), ids[:8]
    greedy = {"max_new_tokens": 100, "do_sample": False, "pad_token_id": 0}
    contenders = {
        "Plait": seconds(lambda: list(writer.tokens(prompt.tolist()))),
        "transformers": seconds(lambda: theirs.generate(prompt[None], **greedy)),
    }
    bench.compare("100 greedy tokens from distilgpt2", "Seconds", contenders)
