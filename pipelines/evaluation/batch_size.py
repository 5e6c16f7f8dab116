"""How many examples are scored at a time, where the manifest does not say."""

from __future__ import annotations

from plait.backends.traits import Traits
from plait.ops.costs.worker import Worker
from plait.ops.graph import Graph
from plait.ops.module_call import module_in
from plait.ops.sizes import symbols
from plait.pipelines.data.types import Dataset

_TOKENS, _ROWS = 2048, 16
"""A CPU gains nothing from more."""
_MOST_TOKENS, _MOST_ROWS, _MOST_BYTES = 65536, 1024, 4 * 2**30


def default_batch_size(traits: Traits, graph: Graph, data: Dataset, window: int | None) -> int:
    """On an accelerator, it is doubled while the activations stay within a fixed budget.

    The device's own memory has no say, so that one key gives one result.
    """
    rows = max(1, _TOKENS // window) if window and data.document else _ROWS
    shapes = [value.shape for value in graph.inputs.values()]
    lengths = symbols(*(size for shape in shapes for size in shape[1:]))
    unknown = module_in(graph) or (lengths and not (window and data.tokenizer))
    if traits.device == "cpu" or unknown:
        return rows
    worker, counts = Worker(traits.lower(graph)), symbols(*(n for s in shapes for n in s[:1]))

    def fits(rows: int) -> bool:
        sizes = dict.fromkeys(lengths, window or 0) | dict.fromkeys(counts, rows)
        most = _MOST_TOKENS // window if window and lengths else _MOST_ROWS
        return rows <= min(most, _MOST_ROWS) and worker.footprint(sizes).peak <= _MOST_BYTES

    while counts and fits(2 * rows):
        rows *= 2
    return rows
