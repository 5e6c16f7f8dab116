"""The costs of a model, as `plait plan` gives them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from plait.backends.choice import BackendChoice
from plait.backends.lowering import KernelChoice, explain, explain_update
from plait.backends.selection import traits_of
from plait.ops import tensor as T
from plait.ops.costs.inventory import count_parameters, key_value_cache
from plait.ops.costs.tree import CostTree, cost_tree
from plait.ops.costs.worker import Worker
from plait.ops.graph import Graph
from plait.ops.sizes import evaluate, product
from plait.ops.tracing import Tracer
from plait.ops.types import is_float
from plait.ops.update import LOSS_COUNT, LOSS_SUM, build_update
from plait.pipelines.data.types import Dataset
from plait.pipelines.models.model import Model, assumed_size
from plait.pipelines.training.budget import UNKNOWN, Budget, Capacity, row_lengths, sizes_for
from plait.pipelines.training.compiling import as_compiled
from plait.pipelines.training.length import Length
from plait.pipelines.training.packing import training_graph
from plait.pipelines.training.rated_peaks import model_flops, products_in
from plait.pipelines.training.settings import Training


@dataclass(frozen=True)
class Flops:
    """For each token or example. All but `elementwise` are matmul FLOPs."""

    forward: float | None
    training: float | None
    """Forward, backward and `recomputed`."""
    recomputed: float
    elementwise: float | None
    """Elements that the forward pass computes outside matrix products."""
    model: float | None
    """Those of `training` that MFU counts."""


@dataclass(frozen=True)
class MemoryUse:
    """Bytes on each worker."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    host: int
    peak: int
    peak_during: str
    key_value_cache: int
    """To generate a micro-batch at full length. It is no part of the peak."""
    available: int | None
    refusal: str | None
    """Why a launch would be refused, and what would fit."""


@dataclass(frozen=True)
class Report:
    """A model's parameters, FLOPs and memory under some settings."""

    parameters: int
    trainable: int
    active: int
    estimated: bool
    """Whether the parameter counts rest on a size that only a run can tell."""
    assumed: dict[str, int]
    """Such sizes, and lengths of rows that are not known."""
    unit: str
    sizes: dict[str, int]
    """Of one micro-batch."""
    settings: dict[str, Any]
    flops: Flops
    memory: MemoryUse
    placement_sensitive: list[str]
    lowering: list[KernelChoice]
    tree: CostTree
    length: Length | None = None
    """Of the training, as far as it is known."""
    module: str | None = None
    """The torch module that the model is. Its FLOPs and activations are not known."""


def cost_model(
    model: Model,
    training: Training | None = None,
    backend: BackendChoice | None = None,
    data: Dataset | None = None,
    capacity: Capacity = UNKNOWN,
) -> Report:
    """The costs of `training`, or without it of one row's forward pass.

    `device` is one worker's memory in bytes, if that is known.
    """
    backend = backend or BackendChoice()
    traits, assumed = traits_of(backend), assumed_sizes(model)
    precision = training.precision if training else "fp32"
    graph = training_graph(model, training, assumed) if training else model.graph(sizes=assumed)
    estimated = bool(assumed)
    lengths, guessed = row_lengths(model, graph, data, training.context if training else None)
    settings: dict[str, Any] = {
        "backend": backend.label,
        "precision": products_in(precision, backend),
    }
    available = refusal = None
    if training:
        update = build_update(with_loss(graph), training.optimizer, training.clip, precision)
        budget = Budget(training, update, backend, lengths)
        worker, rows = budget.worker, budget.rows(capacity)
        passing, available = budget.footprint(rows), budget.room(capacity)
        refusal = as_compiled(budget).refusal(rows, capacity)
        shown = {"batch_size", "workers", "strategy", "activation_checkpointing"}
        settings |= {"optimizer": training.optimizer.op, **training.model_dump(include=shown)}
        settings |= training.model_dump(include={"peak_tflops"}, exclude_none=True)
    else:
        worker, rows = Worker(traits.lower(graph), on_host=traits.host_memory), 1
        passing = worker.footprint(sizes_for(graph, rows, lengths))

    sizes = sizes_for(graph, rows, lengths)
    tokens = graph.inputs.get("tokens")
    items = evaluate(product(tokens.shape), sizes) if tokens is not None else rows
    counts, work = count_parameters(worker.lowered, sizes, items), worker.work
    parts = work.forward, work.training, work.recomputed, work.elementwise
    flops = Flops(*(_whole(evaluate(n, sizes) / items) for n in (*parts, model_flops(worker))))
    if model.module:
        flops = Flops(None, None, 0, None, None)
    rules = explain_update(traits, worker.update) if worker.update else []
    measured = worker.update.measured if worker.update else graph
    return Report(
        parameters=counts.total,
        trainable=counts.trainable,
        active=counts.active,
        estimated=estimated,
        assumed=assumed | {size: lengths[size] for size in guessed},
        unit="example" if tokens is None else "token",
        sizes=sizes,
        settings=settings | {"micro_batch_size": rows},
        flops=flops if training else replace(flops, training=None, model=None),
        memory=MemoryUse(
            **asdict(worker.memory(passing)),
            key_value_cache=key_value_cache(graph, sizes),
            available=available,
            refusal=str(refusal) if refusal else None,
        ),
        placement_sensitive=list(map(str, graph.placement_sensitive)) if training else [],
        lowering=[*explain(traits, traits.with_fused_heads(measured).body), *rules],
        tree=cost_tree(graph, worker.tape, sizes, passing.retained),
        module=model.module.name if model.module else None,
    )


def assumed_sizes(model: Model) -> dict[str, int]:
    """Likely values of the sizes that only a run can tell."""
    unknown = (n for n, size in model.sizes.items() if not (size or model.spec.settings.get(n)))
    return {name: assumed_size(name, model.tokenizer) for name in unknown}


def with_loss(graph: Graph) -> Graph:
    """A model that has no loss, such as a bare encoder, is costed as if all its outputs had one."""
    if {LOSS_SUM, LOSS_COUNT} <= graph.outputs.keys():
        return graph
    with Tracer().active() as recording:
        sums = [y.sum() for y in graph.outputs.values() if is_float(y.dtype)]
        loss = {LOSS_SUM: sum(sums, T.constant(0.0)), LOSS_COUNT: T.constant(1)}
    return replace(graph, body=(*graph.body, *recording.body), outputs={**graph.outputs, **loss})


def _whole(number: float) -> float:
    return int(number) if number.is_integer() else number
