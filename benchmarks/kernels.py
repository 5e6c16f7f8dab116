"""Each PyTorch kernel against its expansion: time, memory and error, forward and backward."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch.profiler import profile

from benchmarks.timing import Bench, seconds
from plait.backends.call import trace_call
from plait.backends.choice import BackendChoice
from plait.backends.interface import Gradient
from plait.backends.parity import Case, distance, kernels_in
from plait.backends.selection import open_backend
from plait.ops.examples import integers, normal
from plait.ops.passes import lower
from plait.ops.registry import find_op

_ROWS, _IMAGES, _HEADS = (8, 256, 384), (16, 64, 32, 32), (4, 6, 256, 64)
_CALLS = {
    "projection.linear": ([(12, 64, 128)], {"out_features": 512}),
    "attention.sdpa": ([_HEADS] * 3, {"causal": True}),
    "attention.flash": ([_HEADS] * 3, {"causal": True}),
    "attention.gqa": ([_HEADS, *[(4, 2, 256, 64)] * 2], {"causal": True}),
    "train.loss.cross_entropy": ([(2048, 8192)], {"target": integers(8192, 2048)}),
    "math.groupnorm": ([_IMAGES], {}),
    "math.batchnorm": ([_IMAGES], {}),
    "pooling.max_pool2d": ([_IMAGES], {}),
    "pooling.avg_pool2d": ([_IMAGES], {}),
}


def kernels(bench: Bench) -> None:
    backend = open_backend(BackendChoice())
    print("\n### Kernels against their expansions\n")
    print("| Op | Kernel, ms | Speed-up | Peak memory, share | Difference |\n|---|---|---|---|---|")
    for op in dict.fromkeys(kernel.name for kernel in backend.traits.kernels):
        shapes, config = _CALLS.get(op, ([_ROWS], {}))
        inputs = [normal(*shape) for shape in shapes]
        graph, arrays, _ = trace_call(find_op(op), inputs, config, training=True)
        floats = [name for name, array in arrays.items() if array.dtype == np.float32]
        gradient = Gradient("", (*floats, *graph.trainable))
        case = Case(op, graph, arrays | graph.initial_arrays(0), gradient)
        assert kernels_in(case, backend), f"{op}'s kernel steps aside at this size"
        placed = backend.feed(graph, case.arrays)
        loaded = backend.compile(graph, gradient), backend.load(lower(graph), gradient)
        runs = [partial(executable, placed, 0) for executable in loaded]
        fused, expanded = np.median([[seconds(run)() for run in runs] for _ in range(7)], 0)
        error = distance(*(backend.fetch(run().outputs[""]) for run in runs))
        share = _peak_bytes(runs[0]) / _peak_bytes(runs[1])
        print(f"| {op} | {fused * 1e3:.1f} | {expanded / fused:.1f} | {share:.2f} | {error:.0e} |")


def _peak_bytes(run: partial) -> int:
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events]).max())
