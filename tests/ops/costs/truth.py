"""What PyTorch really computes, saves and allocates when it runs a lowered graph eagerly."""

import weakref
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch.utils import flop_counter
from torch.utils.checkpoint import checkpoint

from plait.backends.choice import BackendChoice
from plait.backends.interpreter import Frame, bind_sizes
from plait.backends.selection import open_backend
from plait.backends.torch.modules import build_module
from plait.ops.sizes import evaluate

CPU = open_backend(BackendChoice())
aten = torch.ops.aten

# FlopCounterMode passes over these. For the CPU's fused attention, it has formulas for CUDA's.
_UNCOUNTED = {
    aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v)
    ),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda grad, q, k, v, *_, **__: flop_counter.sdpa_backward_flop_count(grad, q, k, v)
    ),
    aten._grouped_mm: lambda a, b, *_, **__: 2 * a[0] * a[1] * b[-1],
}


def random_inputs(graph, sizes):
    rng = np.random.default_rng(0)
    draw = {"bool": np.ones, "int64": partial(rng.integers, 0, 2)}
    return {
        name: draw.get(value.dtype, rng.random)([evaluate(n, sizes) for n in value.shape])
        for name, value in graph.inputs.items()
    }


class _Saved:
    def __init__(self, tensor):
        self.tensor = tensor.detach()


class Eager:
    def __init__(self, lowered, arrays, wrt, of, *, recompute=False):
        self.lowered, self.of, self.given = lowered, of, CPU.feed(lowered, arrays)
        self.leaves = [self.given[name].requires_grad_() for name in wrt]
        self.module = build_module(lowered, {})
        for layer in self.module.layers if recompute else ():
            layer.routine = partial(checkpoint, layer.routine, use_reentrant=False)

    def loss(self):
        given, lowered = self.given, self.lowered
        name_of = {value: name for name, value in lowered.sources.items()}
        frame = Frame(bind_sizes(lowered.inputs, given), torch.device("cpu"))
        results = self.module(frame, *[given[name_of[value]] for value in self.module.arguments])
        return results[list(lowered.outputs).index(self.of)].sum()

    def flops(self):
        """Of the forward pass, and of both."""
        with flop_counter.FlopCounterMode(display=False, custom_mapping=_UNCOUNTED) as mode:
            loss, forward = self.loss(), mode.get_total_flops()
            loss.backward()
        return forward, mode.get_total_flops()

    def saved(self):
        """The bytes that autograd holds after the forward pass, without the variables."""
        alive = weakref.WeakSet()  # A branch that the loss does not depend on lets go of its own.

        def pack(tensor):
            alive.add(packed := _Saved(tensor))
            return packed

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.tensor):
            loss = self.loss()
        held = {s.data_ptr(): s.nbytes() for s in (p.tensor.untyped_storage() for p in alive)}
        del loss
        for name in self.lowered.variables:
            held.pop(self.given[name].untyped_storage().data_ptr(), None)
        return sum(held.values())

    def peak(self, *, accumulates=False):
        """The most bytes that the allocator has handed out during both passes."""
        for leaf in self.leaves:
            leaf.grad = torch.zeros_like(leaf) if accumulates else None
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.loss().backward()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        inputs = sum(self.given[name].nbytes for name in self.lowered.inputs)
        return inputs + max(
            accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
        )
