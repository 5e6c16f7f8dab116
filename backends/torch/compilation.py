"""`torch.compile` for a module of scopes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from plait.backends.interpreter import Frame
from plait.backends.torch.modules import Scope

Run = Callable[..., tuple[Tensor, ...]]


def compile_scopes(root: Scope) -> Scope:
    """Compile, in place, every scope that holds no other. Hooks around a scope still run."""
    for scope in root.modules():
        if isinstance(scope, Scope) and not scope.layers:
            scope.routine = _compiled(scope.routine)
    return root


def _compiled(routine: Run) -> Run:
    """The interpreter is traced to a flat graph first, once for each shape of the inputs.

    Dynamo could trace the interpreter itself, but would then guard its every object on each call.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    programs: dict[Hashable, Run] = {}

    def run(frame: Frame, *tensors: Tensor) -> tuple[Tensor, ...]:
        if (sizes := tuple(frame.sizes.items())) not in programs:
            trace = make_fx(
                lambda *given: routine(frame, *given), tracing_mode="fake", pre_dispatch=True
            )
            with torch.no_grad():
                flat = trace(*(tensor.detach() for tensor in tensors))
            # With PyTorch's own random numbers, compiling changes only the time.
            options: dict[str, str | int | bool | Callable[..., object]] = {"fallback_random": True}
            programs[sizes] = torch.compile(flat, dynamic=False, fullgraph=True, options=options)
        return programs[sizes](*tensors)

    return run
