"""Runs steps as plain functions, as the executor would: check, then run."""

import json
import tempfile
from pathlib import Path

from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context, Metrics, Note, Setting
from plait.pipelines.data.storage import read_rows, rows_file
from plait.pipelines.step import find_step

GPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Steps:
    def __init__(self, folder):
        self.folder = folder
        self.events = []

    @property
    def notes(self):
        return "\n".join(event.text for event in self.events if isinstance(event, Note))

    @property
    def metrics(self):
        return {k: v for e in self.events if isinstance(e, Metrics) for k, v in e.values.items()}

    def run(self, op, config, *, checkpoints=False, **inputs):
        step = find_step(op).model_validate(config)
        promised = step.check(Setting(), **{name: a.type for name, a in inputs.items()})
        output = Path(tempfile.mkdtemp(dir=self.folder))
        kept = Path(tempfile.mkdtemp(dir=self.folder)) if checkpoints else None
        made = step.run(Context(output=output, checkpoints=kept, emit=self.events.append), **inputs)
        assert getattr(made, "columns", None) == getattr(promised, "columns", None)
        return Artifact(output, made)

    def file(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return str(path)

    def load(self, path, **config):
        return self.run("data.huggingface", {"path": path, "validation_fraction": 0, **config})

    def read(self, name, contents, **config):
        return self.load(self.file(name, contents), **config)

    def train(self, data, kind, **config):
        return self.run("tokenizer.train", {"kind": kind, **config}, data=data)

    def encode(self, data, tokenizer, **config):
        return self.run("tokenizer.encode", config, data=data, tokenizer=tokenizer)


def rows(data, split="train"):
    """A split's rows, with labels by name."""
    found = list(read_rows(rows_file(data.path, split)))
    if data.type.labels:
        return [{**row, "label": data.type.labels[row["label"]]} for row in found]
    return found


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
