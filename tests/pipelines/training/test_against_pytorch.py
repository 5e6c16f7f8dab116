"""The whole recipe, against a GPT and a loop written directly in PyTorch."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, f1_score

import plait
from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.sampler import Sampler
from tests.launching import TINY, run_inline, series
from tests.weights import arrays_in

LAYERS, HEADS, CONTEXT = 2, 2, 8


def gpt(w, tokens):
    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"])

    x = w["embed.weight"][tokens] + w["positions.weight"][: tokens.shape[1]]
    for p in (f"layers.{i}" for i in range(LAYERS)):
        qkv = norm(x, f"{p}.attn_norm") @ w[f"{p}.attn.qkv.weight"].T
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ w[f"{p}.attn.out.weight"].T
        hidden = F.gelu(norm(x, f"{p}.mlp_norm") @ w[f"{p}.mlp.up.weight"].T)
        x = x + hidden @ w[f"{p}.mlp.down.weight"].T
    return norm(x, "norm") @ w["embed.weight"].T


def folder_of(trial, step):
    return Path(trial.result.steps[step].path)


def first_weights(trial):
    return {n: torch.from_numpy(x) for n, x in arrays_in(folder_of(trial, "model")).items()}


@pytest.mark.parametrize("micro_batch", ["null", 3])
def test_training_and_scoring_match_pytorch(folder, micro_batch):
    trial = run_inline(
        *TINY,
        f"model.layers={LAYERS}",
        f"train.micro_batch_size={micro_batch}",
        "train.precision=fp64",
        "optimizer.lr=0.01",
        "bench.metrics=[perplexity,accuracy,f1]",
    )
    first = first_weights(trial)
    w = {name: tensor.double().requires_grad_() for name, tensor in first.items()}
    groups = [
        {"params": [t for t in w.values() if t.ndim > 1], "weight_decay": 0.1},
        {"params": [t for t in w.values() if t.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    data = Artifact(folder_of(trial, "tokens"), trial.records["tokens"].type)
    windows = open_split(data, "train", context=CONTEXT)
    for done in range(10):
        cosine = 0.001 + 0.009 * (1 + math.cos(math.pi * (done - 2) / 8)) / 2
        rate = 0.01 * (done + 1) / 3 if done < 2 else cosine
        for group in optimizer.param_groups:
            group["lr"] = rate
        batch = windows.training_batch(Sampler(windows, 0, 4).draw(done + 1))
        logits = gpt(w, torch.from_numpy(batch["tokens"]))
        loss = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch["targets"]).flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(w.values(), 1.0)
        optimizer.step()
        assert series(trial, "train/lr")[done + 1] == pytest.approx(rate, rel=1e-12)
        assert series(trial, "train/loss")[done + 1] == pytest.approx(loss.item(), rel=1e-10)
        assert series(trial, "train/gradient_norm")[done + 1] == pytest.approx(
            norm.item(), rel=1e-9
        )
    for name, tensor in load_file(folder_of(trial, "train") / "model.safetensors").items():
        torch.testing.assert_close(tensor, w[name].detach(), rtol=1e-8, atol=1e-10)

    text = (folder / "text.txt").read_text()
    ids = torch.tensor([sorted(set(text)).index(c) for c in text[int(0.9 * len(text)) :]])
    logits = torch.cat([gpt(w, part[None])[0] for part in ids[:-1].split(CONTEXT)]).detach()
    loss, metrics = F.cross_entropy(logits, ids[1:]).item(), trial.result.metrics
    assert metrics["validation/count"] == len(ids) - 1
    assert metrics["validation/loss"] == pytest.approx(loss, rel=1e-6)
    assert metrics["validation/perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert metrics["validation/accuracy"] == accuracy_score(ids[1:], logits.argmax(-1))
    expected = f1_score(ids[1:], logits.argmax(-1), average="macro")
    assert metrics["validation/f1"] == pytest.approx(expected)


def test_the_recipe_has_nanogpts_size_and_first_weights(folder):
    (folder / "text.txt").write_text("".join(map(chr, range(48, 48 + 65))) * 20)
    overrides = ["experiment=char_lm", "data.path=text.txt", "~steps.train", "~steps.bench"]
    trial = run_inline(*overrides)
    assert plait.plan(overrides)["model"]["parameters"] == 804_096
    for name, tensor in first_weights(trial).items():
        if "norm" in name:
            assert (tensor == 1).all()
        else:
            std = 0.02 / math.sqrt(8) if name.endswith(("out.weight", "down.weight")) else 0.02
            assert abs(tensor.std() - std) < 4 * std / np.sqrt(2 * tensor.numel())
