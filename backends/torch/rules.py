"""Runs any optimizer's rule in place, on a stack of like weights at a time.

A model has few shapes of weight, so this takes few launches, and little memory besides the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from plait.backends.interface import Backend
from plait.backends.interpreter import Frame, routine
from plait.backends.torch.internals import copy_each
from plait.backends.torch.modules import LOWERINGS
from plait.ops.graph import Block, nodes
from plait.ops.rule_batches import SHARED, RuleBatch, rule_batches
from plait.ops.update import LOSS_COUNT, Update

Move = Callable[..., tuple[Tensor, ...]]


class BatchedRules:
    """What `update.graph` computes, written over the old weights and state."""

    def __init__(self, backend: Backend, update: Update) -> None:
        self._backend, self._update = backend, update

    @torch.no_grad()
    def __call__(self, arrays: Mapping[str, Tensor], lr: float, seed: int) -> Tensor:
        """`arrays` has the variables and the totals. Gives the norm of the mean gradient."""
        update = self._update
        rate = self._backend.feed(update.graph, {"lr": np.asarray(lr)})["lr"]
        count = torch.where(arrays[LOSS_COUNT] > 0, arrays[LOSS_COUNT], 1).to(rate.dtype)
        gradients = [arrays[f"gradient.{name}"] for name in update.differentiated]
        norm = total_norm(gradients or [torch.zeros_like(rate)]) / count
        clipped = 1 if update.clip is None else (update.clip / (norm + 1e-6)).clamp(max=1)
        scale = clipped / count
        if self._random:
            torch.manual_seed(seed)
        for batch, move in self._moves:
            given = [[arrays[name] for name in names] for names in batch.reads]
            old = [[arrays[name] for name in names] for names in batch.writes]
            if len(given) == 1:
                _overwrite(old[0], move(rate, scale, *given[0]))
                continue
            stacks = (torch.stack(alike) for alike in zip(*given, strict=True))
            axes = (None,) * len(SHARED) + (0,) * len(given[0])
            new = torch.vmap(move, axes, randomness="different")(rate, scale, *stacks)
            for each, stack in zip(zip(*old, strict=True), new, strict=True):
                copy_each(each, stack.unbind())
        return norm

    @cached_property
    def _random(self) -> bool:
        return self._update.graph.random

    @cached_property
    def _moves(self) -> list[tuple[RuleBatch, Move]]:
        # `vmap` cannot run a loop whose length depends on the values.
        loops = any(node.blocks for node in nodes(self._update.graph.body))
        most = 0 if loops else self._backend.traits.update_batch or 0
        frame = Frame({}, self._backend.target)
        moves: list[tuple[RuleBatch, Move]] = []
        for batch in rule_batches(self._update, most):
            graph = batch.lowered
            results = (*graph.outputs.values(), *graph.updates.values())
            block = Block(tuple(graph.sources.values()), graph.body, results)
            moves.append((batch, partial(routine(block, LOWERINGS), frame)))
        return moves


def total_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return nn.utils.get_total_norm(tensors)
    # On the CPU, vector_norm adds in one long chain, and loses digits on a large tensor.
    return torch.stack([x.square().sum() for x in tensors]).sum().sqrt()


def _overwrite(old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    # New state may be a view of an old weight or state, which is about to be overwritten.
    held = {x.untyped_storage() for x in old}
    copy_each(old, [x.clone() if x.untyped_storage() in held else x for x in new])
