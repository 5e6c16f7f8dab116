"""Trains transformers' model on the rows that a run trained on, with transformers' tokenizer."""

from pathlib import Path

import torch
import transformers

from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.sampler import Sampler
from tests.pipelines.huggingface.test_export import export

RATE = 1e-4
PLAIN = [
    "+model.dropout=0",
    f"optimizer.lr={RATE}",
    "optimizer.weight_decay=0",
    "train.schedule.kind=constant",
    "train.schedule.warmup=0",
    "train.log_every=1",
]


def artifact(trial, step):
    return Artifact(Path(trial.result.steps[step].path), trial.records[step].type)


def exported(trial, step, auto):
    return auto.from_pretrained(export(artifact(trial, step), Path(f"{step}-exported"))).eval()


def their_inputs(tokenizer, rows, config):
    """With `labels`, as transformers' examples make them."""
    options = {"padding": True, "return_tensors": "pt"}
    if "words" not in rows[0]:
        inputs = tokenizer([r["text"] if isinstance(r["text"], str) else tuple(r["text"]) for r in rows], **options)  # fmt: skip
        return {**inputs, "labels": torch.tensor([_answer(row, config) for row in rows])}
    inputs = tokenizer([row["words"] for row in rows], is_split_into_words=True, **options)
    labels = torch.full_like(inputs["input_ids"], -100)
    for index, row in enumerate(rows):
        for word, tag in enumerate(row["tags"]):
            labels[index, inputs.word_to_tokens(index, word).start] = config.label2id[tag]
    return {**inputs, "labels": labels}


def _answer(row, config):
    if "labels" in row:
        return [float(label in row["labels"]) for label in config.id2label.values()]
    return row["target"] if "target" in row else config.label2id[row["label"]]


def their_losses(trial, auto, source, loss=None):
    """By update, from the run's own first weights. `loss(model, tokenizer, rows)` replaces its own."""
    model, settings = exported(trial, "model", auto), trial.plan.steps["train"].step
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    examples = open_split(artifact(trial, "tokens"), "train")
    sampler = Sampler(examples, 0, settings.batch_size)
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0), {}
    for update in range(1, settings.steps + 1):
        rows = examples.raw(sampler.draw(update))
        if loss:
            value = loss(model, tokenizer, rows)
        else:
            value = model(**their_inputs(tokenizer, rows, model.config)).loss
        optimizer.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses[update] = value.item()
    return losses
