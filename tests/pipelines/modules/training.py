"""Short runs of a module, and the plain loop that they are held to."""

from pathlib import Path

import torch
import torch.nn.functional as F

from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.sampler import Sampler

SHORT = [
    "train.steps=6",
    "train.batch_size=4",
    "train.log_every=1",
    "train.eval_every=0",
    "train.schedule.kind=constant",
    "train.schedule.warmup=0",
    "optimizer=adam",
    "optimizer.lr=0.01",
]
TEXT = ["experiment=char_lm", "data.path=text.txt", "train.context=8", *SHORT]


def folder_of(trial, step="train"):
    return Path(trial.result.steps[step].path)


def examples_of(trial, split="train", step="tokens", context=8):
    data = Artifact(folder_of(trial, step), trial.records[step].type)
    return open_split(data, split, context=context)


def tensors(batch):
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def next_token_loss(net, batch):
    logits = net(batch["tokens"])
    return F.cross_entropy(getattr(logits, "logits", logits).mT, batch["targets"])


def plain_loop(net, examples, loss_of=next_token_loss):
    """Each update's loss, as `SHORT` trains."""
    optimizer, losses = torch.optim.Adam(net.train().parameters(), lr=0.01), {}
    for update in range(1, 7):
        batch = examples.training_batch(Sampler(examples, 0, 4).draw(update))
        loss = loss_of(net, tensors(batch))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        losses[update] = loss.item()
    return losses
