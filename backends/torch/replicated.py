"""`ddp` with PyTorch: gradients are added up while the backward pass still runs."""

# No `from __future__ import annotations`: DDP inspects those of its hook.
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from plait.backends.interface import Backend
from plait.backends.torch.learner import TorchLearner
from plait.ops.graph import nodes
from plait.ops.lazy import Weight
from plait.ops.update import Update


class ReplicatedLearner(TorchLearner):
    """Every worker holds all the weights, and ends an update's last pass with the same sums."""

    def __init__(
        self, backend: Backend, update: Update, arrays: Mapping[str, Weight], **options: bool
    ) -> None:
        super().__init__(backend, update, arrays, **options)
        self.summed = frozenset(f"gradient.{name}" for name in update.differentiated)
        names = {variable.value: name for name, variable in self.lowered.parameters.items()}
        read = (value for node in nodes(self.lowered.body) for value in node.inputs)
        weights = (self.parameters[names[value]] for value in dict.fromkeys(read) if value in names)
        self._replica = DistributedDataParallel(
            _InOrderOfUse(weights, self.module),
            init_sync=False,
            gradient_as_bucket_view=True,
            # Otherwise DDP rebuilds its buckets after the first update, and the sums of a resumed
            # run would round differently from those of an undisturbed one.
            find_unused_parameters=True,
        )
        self._replica.register_comm_hook(None, _summed)
        self.run_module = self._replica.__call__

    def micro_batch(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._replica.no_sync()


class _InOrderOfUse(nn.Module):
    """DDP sends buckets in the reverse of the order in which a module lists its weights."""

    def __init__(self, weights: Iterable[nn.Parameter], module: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.module = module

    def forward(self, *arguments: Any) -> Any:
        return self.module(*arguments)


def _summed(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """The sum, not the mean: the update divides once, by the whole batch's count."""
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
