"""How many examples are scored at a time, where the manifest does not say, and in what memory."""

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
    if traits.device == "cpu" or not (sizes := _open_sizes(graph, data, window)):
        return rows
    worker, (counts, lengths) = Worker(traits.lower(graph)), sizes
    most = min(_MOST_TOKENS // window, _MOST_ROWS) if window and lengths else _MOST_ROWS

    def fits(rows: int) -> bool:
        sizes = lengths | dict.fromkeys(counts, rows)
        return rows <= most and worker.footprint(sizes).peak <= _MOST_BYTES

    while counts and fits(2 * rows):
        rows *= 2
    return rows


def scoring_bytes(
    traits: Traits, graph: Graph, data: Dataset, window: int | None, rows: int
) -> int | None:
    """The most that a batch of the longest rows takes with the weights, if that is known."""
    if not (sizes := _open_sizes(graph, data, window)):
        return None
    worker, (counts, lengths) = Worker(traits.lower(graph)), sizes
    return worker.memory(worker.footprint(lengths | dict.fromkeys(counts, rows))).peak


def _open_sizes(
    graph: Graph, data: Dataset, window: int | None
) -> tuple[list[str], dict[str, int]] | None:
    """Those that count rows, and the others at their largest. None if its memory is not known."""
    shapes = [value.shape for value in graph.inputs.values()]
    lengths = symbols(*(size for shape in shapes for size in shape[1:]))
    if module_in(graph) or (lengths and not (window and data.tokenizer)):
        return None
    counts = symbols(*(size for shape in shapes for size in shape[:1]))
    return list(counts), dict.fromkeys(lengths, window or 0)
