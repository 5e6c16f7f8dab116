"""`fsdp` with PyTorch: a learner whose weights FSDP2 shards."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from plait.backends.learner import Checks, MicroBatches, Totals
from plait.backends.torch.backend import TorchBackend
from plait.backends.torch.dtensors import ShardedTorchBackend
from plait.backends.torch.learner import TorchLearner
from plait.backends.torch.modules import LayerModule, build_module, compile_layers, recompute_layers
from plait.backends.torch.primitives import torch_dtype
from plait.ops.graph import Graph, nodes
from plait.ops.lazy import Weight, rows_of
from plait.ops.primitives.sources import CAST
from plait.ops.update import LOSS_COUNT, Update, for_shards

_GATHER_IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


class ShardedLearner(TorchLearner):
    """Holds a run of the rows of each weight, with their gradient and optimizer state.

    FSDP2 gathers a layer's weights while it runs, and adds up their gradients. The optimizer then
    moves the shards as if they were a smaller model. A weight with too few rows stays whole.
    """

    def __init__(
        self,
        shards: ShardedTorchBackend,
        update: Update,
        arrays: Mapping[str, Weight],
        **options: bool,
    ) -> None:
        self._shards, self._group, self._clip = shards, shards.group, update.clip
        lowered = shards.traits.lower(update.measured)
        self._placeholders = _placeholders(lowered, update.differentiated)
        self._in_bf16, beside_bf16 = _gathered_in_bf16(lowered, self._placeholders)
        own = {
            name: rows_of(arrays[name], shards.own_rows(arrays[name].shape[0]))
            for name, variable in lowered.parameters.items()
            if shards.divides(arrays[name].shape, variable.dtype) and name not in beside_bf16
        }
        self._placeholders = {name: self._placeholders[name] for name in own}
        self.summed = frozenset(f"gradient.{n}" for n in own if n in update.differentiated)
        local = for_shards(update, {name: rows.shape for name, rows in own.items()})
        for name, slot in local.graph.variables.items():
            if slot.value.shape != arrays[name].shape:
                own[name] = rows_of(arrays[name], shards.own_rows(arrays[name].shape[0]))
        self._whole_shapes = {name: arrays[name].shape for name in own}
        # The rules see plain tensors of this worker's rows.
        super().__init__(TorchBackend(shards.traits), local, {**arrays, **own}, **options)
        self.backend = shards

    def build(self, lowered: Graph) -> LayerModule:
        """FSDP2 shards placeholders, and is then handed the rows that this worker has read."""
        split = self._placeholders
        root = build_module(lowered, self.parameters | split)
        root = compile_layers(root) if self.compiled else root
        root = recompute_layers(root) if self.recompute else root
        whole = {weight for name, weight in self.parameters.items() if name not in split}
        self._sharded: dict[str, Any] = {}
        for module in reversed([*_layer_modules(root)]):
            held = {name: str(index) for index, name in enumerate(module.names) if name in split}
            if not (held or module is root):
                continue
            module.register_forward_hook(_without_views_of_weights)
            policy = _GATHER_IN_BF16 if held.keys() & self._in_bf16 else MixedPrecisionPolicy()
            sharded: Any = fully_shard(
                module, mesh=self._shards.mesh, mp_policy=policy, ignored_params=whole
            )
            # The sum, not the mean: the update divides once, by the whole batch's count.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            rows = {key: self._joined(name, self.arrays) for name, key in held.items()}
            module.weights.load_state_dict(rows, strict=False, assign=True)
            self._sharded |= {name: module.weights[int(key)] for name, key in held.items()}
        self._adopt_shards()
        return root

    def accumulate(self, micro_batches: MicroBatches, seed: int) -> tuple[Totals, Checks]:
        found = super().accumulate(micro_batches, seed)
        self._adopt_shards()
        return found

    def take_gradient(self, name: str) -> Tensor:
        if (weight := self._sharded.get(name)) is None or weight.grad is None:
            return super().take_gradient(name)
        gradient, weight.grad = weight.grad.to_local(), None
        return gradient

    @torch.no_grad()
    def apply(self, totals: Totals, lr: float, seed: int) -> Tensor:
        """The norm spans the shards, so the gradients are scaled here rather than by the rules."""
        gradients = {name: x for name, x in totals.items() if name.startswith("gradient.")}
        counted = (x for n, x in gradients.items() if n in self.summed or self._group.is_rank_zero)
        zero = next(iter(gradients.values())).new_zeros(())
        squares = self._group.sum({"": sum((x.square().sum() for x in counted), zero)})[""]
        count = torch.where(totals[LOSS_COUNT] > 0, totals[LOSS_COUNT], 1)
        norm = squares.sqrt() / count
        scale = (self._clip / (norm + 1e-6)).clamp(max=1) if self._clip else zero + 1
        means = {name: gradient.mul_(scale / count) for name, gradient in gradients.items()}
        super().apply({**totals, **means, LOSS_COUNT: torch.ones_like(count)}, lr, seed)
        return norm

    def gradients(self, totals: Totals) -> dict[str, Tensor]:
        own = super().gradients(totals)
        return own | {n: self._joined(n, own) for n in own.keys() & self._whole_shapes.keys()}

    def assign(self, arrays: Mapping[str, Weight]) -> None:
        divided, rows = arrays.keys() & self._whole_shapes.keys(), self._shards.own_rows
        own = {name: rows_of(arrays[name], rows(arrays[name].shape[0])) for name in divided}
        super().assign({**arrays, **own})

    def state(self) -> dict[str, Tensor]:
        return self.arrays | {name: self._joined(name, self.arrays) for name in self._whole_shapes}

    def _joined(self, name: str, shards: Mapping[str, Tensor]) -> Tensor:
        return self._shards.joined(shards[name].detach(), self._whole_shapes[name])

    @torch.no_grad()
    def _adopt_shards(self) -> None:
        """The rules write to FSDP2's own storage, which it may replace on its first pass."""
        for name, weight in self._sharded.items():
            self.parameters[name].data = weight.to_local()


def _placeholders(lowered: Graph, trained: Collection[str]) -> dict[str, nn.Parameter]:
    """The parameters, with no memory."""
    return {
        name: nn.Parameter(
            torch.empty([*map(int, v.value.shape)], dtype=torch_dtype(v.dtype), device="meta"),
            name in trained,
        )
        for name, v in lowered.parameters.items()
    }


def _layer_modules(root: LayerModule) -> Iterator[LayerModule]:
    return (module for module in root.modules() if isinstance(module, LayerModule))


def _gathered_in_bf16(
    lowered: Graph, parameters: Mapping[str, nn.Parameter]
) -> tuple[set[str], set[str]]:
    """The weights that lose nothing if they are gathered in bfloat16, and those beside them.

    FSDP2 gathers all of a layer in one type. So where that is bfloat16, the few weights that are
    read in float32, such as a norm's, are not sharded.
    """
    read_in_full = set(lowered.results)
    for node in nodes(lowered.body):
        if not (node.operation is CAST and node.outputs[0].dtype == "bfloat16"):
            read_in_full.update(node.inputs)
    halved, beside = set[str](), set[str]()
    for module in _layer_modules(build_module(lowered, parameters)):
        values = {name: lowered.parameters[name].value for name in module.names}
        full = {n for n, v in values.items() if v in read_in_full and v.dtype != "bfloat16"}
        sizes = {name: parameters[name].numel() for name in values}
        if 10 * sum(sizes[name] for name in full) < sum(sizes.values()):
            halved |= values.keys() - full
            beside |= full
    return halved, beside


def _without_views_of_weights(module: LayerModule, _: Any, results: tuple[Tensor, ...]) -> Any:
    """FSDP2 frees the gathered weights as soon as their layer has run."""
    held = {weight.untyped_storage().data_ptr() for weight in module.weights}
    return tuple(x.clone() if x.untyped_storage().data_ptr() in held else x for x in results)
