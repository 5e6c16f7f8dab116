"""Training with PyTorch: a module that holds the parameters, autograd, and fused AdamW."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.adam import adam

from plait.backends.interface import Backend, Result, derive_seed
from plait.backends.interpreter import Frame, bind_sizes
from plait.backends.learner import Checks, Learner, MicroBatches, Totals
from plait.backends.torch.compiling import in_fixed_order
from plait.backends.torch.modules import LayerModule, build_module, compile_layers, recompute_layers
from plait.backends.torch.rules import BatchedRules, total_norm
from plait.ops.catalogue import optimizers
from plait.ops.graph import Graph
from plait.ops.lazy import Weight
from plait.ops.module_call import module_in, with_module_attributes
from plait.ops.update import LOSS_COUNT, LOSS_SUM, Update


class TorchLearner(Learner):
    """Eager autograd over an `nn.Module`. It moves the weights in place."""

    def __init__(
        self, backend: Backend, update: Update, arrays: Mapping[str, Weight], **options: bool
    ) -> None:
        super().__init__(backend, update, arrays, **options)
        self.lowered = backend.traits.lower(self.graph)
        self.parameters = {
            name: nn.Parameter(self.arrays[name], name in update.differentiated)
            for name in self.graph.parameters
        }
        self.arrays.update(self.parameters)
        self.module = self.build(self.lowered)
        name_of = {value: name for name, value in self.lowered.sources.items()}
        self._arguments = [name_of[value] for value in self.module.arguments]
        self._random, self.run_module = self.lowered.random, self.module.__call__
        on_cpu = backend.traits.host_memory
        self._in_order = in_fixed_order if self.compiled and on_cpu else nullcontext

        self._fused = backend.traits.updates_in_place(update)
        self._rules = None if self._fused else BatchedRules(backend, update)
        self._groups: dict[int, list[str]] = {}
        for name, rule in update.rules.items():
            self._groups.setdefault(id(rule), []).append(name)

    def build(self, lowered: Graph) -> LayerModule:
        """One module if that will do, since each costs a call."""
        if self.compiled and module_in(lowered):  # Only Dynamo can trace a user's Python.
            return build_module(with_module_attributes(lowered, compiled=True), self.parameters)
        layers = lowered.layers if self.recompute or self.compiled else ()
        module = build_module(replace(lowered, layers=layers), self.parameters)
        module = compile_layers(module) if self.compiled else module
        return recompute_layers(module) if self.recompute else module

    def forward(self, batch: Mapping[str, NDArray[Any]], seed: int) -> Result:
        if self._random:
            torch.manual_seed(seed)
        given = self.arrays | self.backend.feed(self.graph, batch)
        frame = Frame(bind_sizes(self.lowered.inputs, given), self.backend.target)
        return Result.of(self.lowered, self.run_module(frame, *[given[n] for n in self._arguments]))

    def accumulate(self, micro_batches: MicroBatches, seed: int) -> tuple[Totals, Checks]:
        totals: Totals = {}
        checks = []
        for index, batch in enumerate(micro_batches):
            last = index == len(micro_batches) - 1
            with torch.enable_grad(), self._in_order(), self.micro_batch(last=last):
                result = self.forward(batch, derive_seed(seed, index))
                if result.outputs[LOSS_SUM].requires_grad:
                    result.outputs[LOSS_SUM].backward()
            self.arrays.update({name: state.detach() for name, state in result.updates.items()})
            for name, output in result.outputs.items():
                totals[name] = totals[name] + output.detach() if index else output.detach()
            checks.append(tuple(part.detach() for part in result.checks))
        totals |= {f"gradient.{n}": self.take_gradient(n) for n in self.update.differentiated}
        return totals, checks

    def micro_batch(self, *, last: bool) -> AbstractContextManager[object]:
        """What holds during a forward and a backward pass."""
        return nullcontext()

    def take_gradient(self, name: str) -> Tensor:
        weight = self.parameters[name]
        gradient, weight.grad = weight.grad, None
        return torch.zeros_like(weight) if gradient is None else gradient

    @torch.no_grad()
    def apply(self, totals: Totals, lr: float, seed: int) -> Tensor:
        if self._rules is None:
            return self._fused_adam(totals, lr)
        return self._rules(self.arrays | totals, lr, derive_seed(seed))

    @torch.no_grad()
    def assign(self, arrays: Mapping[str, Weight]) -> None:
        for name, array in arrays.items():
            self.arrays[name].copy_(self.backend.place(np.asarray(array)))

    def _fused_adam(self, totals: Totals, lr: float) -> Tensor:
        """What `update.graph` computes for Adam and AdamW, in place and in one pass."""
        gradients = {name: totals[f"gradient.{name}"].contiguous() for name in self.update.rules}
        count = torch.where(totals[LOSS_COUNT] > 0, totals[LOSS_COUNT], 1).float()
        norm = total_norm(list(gradients.values())) / count
        clip = self.update.clip
        divisor = count if clip is None else count * ((norm + 1e-6) / clip).clamp(min=1)
        for names in self._groups.values():
            rule = self.update.rules[names[0]]
            prefixes = [f"{optimizers.STATE}.{name}" for name in names]
            step_names = [f"{prefix}.step" for prefix in prefixes]
            steps = torch.stack([self.arrays[name] for name in step_names])
            adam(
                [self.parameters[name] for name in names],
                [gradients[name] for name in names],
                [self.arrays[f"{prefix}.exp_avg"] for prefix in prefixes],
                [self.arrays[f"{prefix}.exp_avg_sq"] for prefix in prefixes],
                [],
                list(steps.float()),
                fused=True,
                grad_scale=divisor,
                decoupled_weight_decay=rule.op is optimizers.adamw,
                amsgrad=False,
                maximize=False,
                **{**rule.config, "lr": lr * (rule.config["lr"] / self.update.lr)},
            )
            self.arrays.update(zip(step_names, steps + 1, strict=True))
        return norm
