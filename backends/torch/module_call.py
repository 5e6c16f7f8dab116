"""Runs a user's `nn.Module` on the weights and buffers that a graph hands it."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from plait.backends.interpreter import Frame
from plait.backends.torch.compiling import compiled_module
from plait.backends.torch.internals import is_persistent, set_tensor
from plait.errors import InputError
from plait.ops.graph import Origin, members
from plait.ops.module_call import Builder
from plait.ops.types import Precision

_OUTPUT_NAMES = {"last_hidden_state": "hidden", "pooler_output": "pooled", "0": "logits"}

Report: TypeAlias = Callable[[Origin, bool, int, Tensor], None]
"""Takes a submodule, whether it is a layer, and its output's size and summary: see `ops.probes`."""


def named_outputs(result: object) -> dict[str, Tensor]:
    """The tensors that `forward` gave. A lone one, or the first of a tuple, is `logits`."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    parts = {"0": result} if isinstance(result, Tensor) else members(result)
    return {_OUTPUT_NAMES.get(k, k): part for k, part in parts.items() if isinstance(part, Tensor)}


def run_forward(
    forward: Callable[..., Any], keywords: Mapping[str, str], inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    first = [tensor for name, tensor in inputs.items() if name not in keywords]
    named = {keyword: inputs[name] for name, keyword in keywords.items()}
    if "attention_mask" in named:  # As transformers' tokenizers give it.
        named["attention_mask"] = named["attention_mask"].long()
    return named_outputs(forward(*first, **named))


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and the persistent buffers. A tied one is there once, by its first name."""
    buffers = {name: x for name, x in module.named_buffers() if is_persistent(module, name)}
    return {**dict(module.named_parameters()), **buffers}


def report_outputs(module: nn.Module, report: Report) -> None:
    """Of each submodule's first float output, whenever it is called."""

    def hook(path: str, is_layer: bool, part: nn.Module, _: object, result: object) -> None:
        for x in named_outputs(result).values():
            if x.is_floating_point() and x.layout == torch.strided and x.numel():
                x = x.to(torch.promote_types(x.dtype, torch.float32))
                summary = torch.stack([x.square().sum(), x.min(), x.max()])
                report(Origin(path, type(part).__name__, "model"), is_layer, x.numel(), summary)
                return

    lists = (part for part in module.modules() if isinstance(part, nn.ModuleList))
    blocks = {id(block) for part in lists for block in part}
    for path, part in module.named_modules():
        if path and not isinstance(part, torch.jit.ScriptModule):  # Those take no hooks.
            is_layer = id(part) in blocks or bool([*part.parameters(recurse=False)])
            part.register_forward_hook(partial(hook, path, is_layer))


class ModuleRunner:
    """The lowering of `ops.module_call.MODULE`. Each has an instance of the module to itself.

    The tensors stay in the module after a call, since its own activation checkpointing reads them
    in the backward pass. `torch.func.functional_call` would have taken them out by then.
    """

    framed = stateful = True

    def __init__(
        self,
        builder: Builder,
        training: bool,
        precision: Precision,
        compiled: bool = False,
        report: Report | None = None,
    ) -> None:
        """`report` is told of each submodule's output, in a pass that is to change nothing."""
        self._name, self._interface = builder.name, builder.interface
        self._training, self._precision = training, precision
        self._module: nn.Module = builder.build().train(training)
        self._forward = compiled_module(self._module) if compiled else self._module
        self._device: torch.device | None = None
        self._only_looks = report is not None
        if report:
            report_outputs(self._module, report)

        state, interface = state_of(self._module), builder.interface
        self._names = [*interface.parameters, *interface.buffers]
        if differing := state.keys() ^ set(self._names):
            raise InputError(f"{self._name} now differs from its saved weights in {min(differing)}")
        name_of = {id(tensor): name for name, tensor in state.items()}
        self._holders: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in self._names}
        self._unsaved: list[tuple[nn.Module, str]] = []
        for owner in self._module.modules():
            parameters = owner.named_parameters(recurse=False, remove_duplicate=False)
            buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
            for key, tensor in (*parameters, *buffers):
                holders = self._holders[name_of[id(tensor)]] if id(tensor) in name_of else None
                (self._unsaved if holders is None else holders).append((owner, key))
        # It frees the memory, and a second reference, as in a plain list, then fails if it is used.
        for tensor in state.values():
            tensor.data = torch.empty(0, dtype=tensor.dtype)

    def __call__(self, frame: Frame, *tensors: Tensor) -> list[Tensor]:
        interface, count = self._interface, len(self._interface.inputs)
        given = dict(zip(self._names, tensors[count:], strict=True))
        # A module changes its buffers in place, and a graph's call leaves its arguments alone.
        given |= {name: given[name].clone() for name in interface.buffers}
        # It may move a parameter too, such as an average, which only training's own pass may do.
        self._put({n: x.clone() for n, x in given.items()} if self._only_looks else given)
        if self._device != frame.device:
            self._move_unsaved(frame.device)
        if self._training:  # Like PyTorch's, these must not depend on where a run was resumed.
            random.seed(torch.initial_seed())
            np.random.seed(torch.initial_seed() % 2**32)

        inputs = dict(zip(interface.inputs, tensors[:count], strict=True))
        with torch.autocast(frame.device.type, torch.bfloat16, self._precision == "bf16"):
            found = run_forward(self._forward, interface.keywords, inputs)
        if lacking := interface.outputs.keys() - found.keys():
            raise InputError(f"{self._name} gave no {min(lacking)} for this batch")
        buffers = [self._buffer(name, given[name]) for name in interface.buffers]
        if self._only_looks:
            self._put(given)  # It frees the copies.
        return [self._widened(x) for x in (*(found[name] for name in interface.outputs), *buffers)]

    def _put(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for owner, key in self._holders[name]:
                set_tensor(owner, key, tensor)

    def _buffer(self, name: str, before: Tensor) -> Tensor:
        after = getattr(*self._holders[name][0])
        if self._training and after.shape != before.shape:
            raise InputError(
                f"{self._name} changed the shape of its buffer {name}",
                hint="give it its full size from the start, or if it is a cache, persistent=False",
            )
        return after.detach()

    def _move_unsaved(self, device: torch.device) -> None:
        for owner, key in self._unsaved:
            set_tensor(owner, key, self._widened(getattr(owner, key).to(device)))
        self._device = device

    def _widened(self, tensor: Tensor) -> Tensor:
        wide = torch.float64 if self._precision == "fp64" else torch.float32
        return tensor.to(wide) if tensor.is_floating_point() else tensor
