"""Scoring and generating, each against the library that people would use."""

from __future__ import annotations

import json
import os
import time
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
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.likelihood import Likelihood
from plait.pipelines.inference.prompts import Prompter
from plait.pipelines.inference.sampling import Sampling
from plait.pipelines.step import find_step
from plait.pipelines.tokenization.codec import Codec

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
        "Plait": seconds(lambda: writer.replies([prompt.tolist()])),
        "transformers": seconds(lambda: theirs.generate(prompt[None], **greedy)),
    }
    bench.compare("100 greedy tokens from distilgpt2", "Seconds", contenders)


def batched(bench: Bench) -> None:
    """32 prompts of 8 to 39 tokens. No end token stops either side."""
    for name in (MODEL, "HuggingFaceTB/SmolLM2-135M"):
        source = locate(name)
        model = source.model()
        model = model.model_copy(update={"lineage": None})
        codec = Codec(source.codec.pipeline, {})
        settings, backend = Sampling(max_tokens=32), open_backend(BackendChoice())
        writer = Writer(model, source.weights(source.model()), codec, backend, settings)
        [ids] = codec.encode([bench.text.read_text()[:20_000]])
        prompts = [ids[100 * n :][: 8 + n] for n in range(32)]
        padded = torch.tensor([[-1] * (39 - len(prompt)) + prompt for prompt in prompts])
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        generate = partial(
            theirs.generate,
            padded.clamp(min=0),
            attention_mask=padded >= 0,
            max_new_tokens=32,
            eos_token_id=None,
            pad_token_id=0,
        )
        ours = [reply.tokens for reply in writer.replies(prompts)]
        same = sum(a == b for a, b in zip(ours, generate()[:, 39:].tolist(), strict=True))
        contenders = {
            "Plait": seconds(partial(writer.replies, prompts), time.process_time),
            "transformers": seconds(generate, time.process_time),
        }
        title = f"32 greedy tokens after each of 32 prompts, from {name}; {same} texts are the same"
        bench.compare(title, "Seconds", contenders)


def likelihoods(bench: Bench) -> None:
    """Beside lm-evaluation-harness, on the first rows of two files in PLAIT_TEST_DATA."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    source = locate("openai-community/gpt2")
    model = source.model()
    engine = Likelihood(model, source.weights(model), open_backend(BackendChoice()))
    prompter = Prompter(model, source.codec)
    theirs = HFLM("openai-community/gpt2", device="cpu", batch_size=8, dtype="float32")

    def ours(texts: list[tuple[str, str]]) -> None:
        engine(prompter.pairs(texts))

    lambada = [(row["context"], f" {row['continuation']}") for row in _rows("lambada.jsonl", 32)]
    piqa = [
        (f"Question: {row['goal']}\nAnswer:", f" {row[choice]}")
        for row in _rows("piqa-valid.jsonl", 32)
        for choice in ("sol1", "sol2")
    ]
    for name, texts in {"LAMBADA": lambada, "PIQA": piqa}.items():
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in texts]
        contenders = {
            "Plait": seconds(partial(ours, texts), time.process_time),
            "the harness": seconds(
                partial(theirs.loglikelihood, requests, True), time.process_time
            ),
        }
        bench.compare(f"gpt2's likelihoods on 32 rows of {name}", "Seconds", contenders)


def _rows(file: str, count: int) -> list[dict[str, Any]]:
    lines = Path(os.environ["PLAIT_TEST_DATA"], file).read_text("utf-8").split("\n")
    return [json.loads(line) for line in lines[:count]]
