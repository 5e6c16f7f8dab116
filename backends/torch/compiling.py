"""`torch.compile` of a routine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import deterministic

from plait.backends.interpreter import Frame
from plait.backends.torch.internals import trace_flat

Run = Callable[..., tuple[Tensor, ...]]

# With PyTorch's own random numbers, compiling changes only the time.
_OPTIONS: dict[str, Any] = {"fallback_random": True}
_MOST_SHAPES = 256


def compiled(routine: Run) -> Run:
    """The interpreter is traced to a flat graph first, once for each kind of input.

    Dynamo could trace the interpreter itself, but would then guard its every object on each call.
    """
    programs: dict[Hashable, Run] = {}

    def run(frame: Frame, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Equal layers may differ in which weights are frozen, and Dynamo allows few variants.
        kind = (*frame.sizes.items(), *[(x.requires_grad, x.dtype, x.stride()) for x in tensors])
        if kind not in programs:
            flat = trace_flat(lambda *given: routine(frame, *given), tensors)
            programs[kind] = torch.compile(flat, dynamic=False, fullgraph=True, options=_OPTIONS)
        return programs[kind](*tensors)

    return run


def compiled_module(module: torch.nn.Module) -> Callable[..., Any]:
    """Every shape gets a program. With dynamic shapes, or past the limit, which code runs a batch
    would depend on those before it, and so on where the run was resumed."""
    limit: dict[str, Any] = {"recompile_limit": _MOST_SHAPES}
    return torch.compile(module, dynamic=False, options=_OPTIONS, **limit)


@contextmanager
def in_fixed_order() -> Iterator[None]:
    """For both passes of compiled code on a CPU, whose threads would race to add up a scatter."""
    settings: Any = deterministic
    enabled, fills = (
        torch.are_deterministic_algorithms_enabled(),
        settings.fill_uninitialized_memory,
    )
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warns)
        settings.fill_uninitialized_memory = fills
