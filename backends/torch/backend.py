"""Runs graphs with PyTorch, on the CPU or a CUDA device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.backends.interface import Backend, Executable, Gradient, Result, Span
from plait.backends.interpreter import Lowerings, program
from plait.backends.learner import Learner
from plait.backends.torch.captured import CapturedLearner, CudaGraphs
from plait.backends.torch.internals import use_threads
from plait.backends.torch.learner import TorchLearner
from plait.backends.torch.modules import LOWERINGS
from plait.backends.torch.primitives import torch_dtype
from plait.backends.torch.spinning import stop_spinning_when_busy
from plait.backends.traits import Traits
from plait.ops.graph import Graph
from plait.ops.lazy import Weight
from plait.ops.update import Update

_MAX_PINNED = 64 * 2**20
"""PyTorch never gives pinned memory back, so large weights do not go through it."""


class TorchBackend(Backend):
    """The `cpu` and `cuda` backends."""

    framework = f"PyTorch {torch.__version__}"
    lowerings: Lowerings = LOWERINGS

    def __init__(self, traits: Traits) -> None:
        self.traits, self.target, self.device = traits, torch.device(traits.name), traits.name
        if self.target.type == "cuda":
            self.device = torch.cuda.get_device_name()
            # Left alone, cuDNN would round a float32 convolution's inputs to TF32.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = traits.tf32
        else:
            stop_spinning_when_busy(torch.get_num_threads())

    def place(self, array: NDArray[Any], dtype: str | None = None) -> Tensor:
        copy = np.array(array, order="C")
        if copy.dtype.name == "bfloat16":  # It is an extension of NumPy, unknown to PyTorch.
            tensor = torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(copy)
        tensor = tensor.to(torch_dtype(dtype)) if dtype else tensor
        # From pinned memory the copy is queued, so the host prepares the next batch meanwhile.
        pinned = self.target.type == "cuda" and tensor.nbytes <= _MAX_PINNED
        return (tensor.pin_memory() if pinned else tensor).to(self.target, non_blocking=pinned)

    def full(self, shape: tuple[int, ...], value: complex, dtype: str) -> Tensor:
        return torch.full(shape, value, dtype=torch_dtype(dtype), device=self.target)

    def fetch(self, array: Tensor) -> NDArray[Any]:
        dtype = torch.float32 if array.dtype == torch.bfloat16 else array.dtype
        # NumPy asks for huge pages, which makes a checkpoint's copy two or three times as quick.
        host = np.empty(array.shape, str(dtype).removeprefix("torch."))
        torch.from_numpy(host).copy_(array.detach())
        return host

    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], **options: bool
    ) -> Learner:
        if self.traits.captures:
            return CapturedLearner(self, update, arrays, CudaGraphs(), **options)
        return TorchLearner(self, update, arrays, **options)

    def capacity(self) -> int:
        share = torch.cuda.get_per_process_memory_fraction() if self.target.type == "cuda" else 1
        return int(share * super().capacity())

    def watch_peak(self) -> Callable[[], int]:
        if self.traits.host_memory:
            return super().watch_peak()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated

    @contextmanager
    def profile(self, file: Path) -> Iterator[Span]:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self.target.type == "cuda" else [kinds.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            yield torch.profiler.record_function
        profiler.export_chrome_trace(str(file))

    def limit_threads(self, most: int | None) -> int | None:
        if self.target.type != "cpu":
            return None
        if most and most < torch.get_num_threads():
            use_threads(most)
        return torch.get_num_threads()

    def load(self, lowered: Graph, gradient: Gradient | None = None) -> Executable:
        run = program(lowered, self.lowerings, device=self.target)
        random = lowered.random

        def execute(arrays: Mapping[str, Tensor], seed: int) -> Result:
            if random:
                torch.manual_seed(seed)
            if gradient is None:
                with torch.no_grad():
                    return Result.of(lowered, run(arrays))
            leaves = {name: arrays[name].detach().requires_grad_() for name in gradient.wrt}
            results = run({**arrays, **leaves})
            total = Result.of(lowered, results).outputs[gradient.of].sum()
            result = Result.of(lowered, [array.detach() for array in results])
            return result._replace(gradients=_gradients(total, leaves))

        return execute


def _gradients(total: Tensor, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not total.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))
