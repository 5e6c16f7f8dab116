"""The passages that a language model predicted worst, with the loss of each token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plait.ops.catalogue.losses import cross_entropy
from plait.ops.graph import Graph, calls, nodes
from plait.ops.passes import live_nodes
from plait.ops.tracing import Tracer
from plait.ops.types import IGNORED
from plait.ops.update import LOSS_SUM
from plait.ops.value import Value
from plait.pipelines.data.batches import Examples
from plait.pipelines.data.task import task_of
from plait.pipelines.data.types import TARGETS, TOKENS, Dataset
from plait.pipelines.evaluation.scoring import Scores
from plait.pipelines.evaluation.worst import SHOWN, Passage, Piece
from plait.pipelines.metrics.metric import Metric
from plait.pipelines.models.model import Model
from plait.pipelines.tasks.language import Language
from plait.pipelines.tokenization.codec import Codec

_LENGTH, _BEFORE, _AFTER = 32, 48, 8
"""In tokens: a passage, and what is shown around it."""
_LOSSES, _TARGETS = "passages.losses", "passages.targets"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class WorstPassage(Metric):
    """Keeps, of each example, where its worst passage starts and then each of its tokens' losses.

    So scoring finds them in its one pass, and holds little more however long the examples are.
    """

    name = "passages.worst"
    reads = (_LOSSES, _TARGETS)

    def values(self, *read: Any) -> np.ndarray:
        losses, targets = read
        losses = np.where(targets == IGNORED, np.nan, losses)
        missing = max(_LENGTH - losses.shape[1], 0)
        losses = np.pad(losses, [(0, 0), (0, missing)], constant_values=np.nan)
        totals = sliding_window_view(np.nan_to_num(losses), _LENGTH, 1).sum(-1)
        starts = totals.argmax(1)[:, None]
        worst = np.take_along_axis(losses, starts + np.arange(_LENGTH), 1)
        return np.hstack([starts, worst]).astype(np.float32)


def with_token_losses(graph: Graph, model: Model, data: Dataset) -> tuple[Graph, list[Metric]]:
    """For a language model, the graph with each token's loss, and the metric that keeps some."""
    fed = (value for name, value in graph.inputs.items() if model.columns[name] == TARGETS)
    targets, logits = next(fed, None), graph.outputs.get("logits")
    if targets is None or not (model.tokenizer and isinstance(task_of(data), Language)):
        return graph, []
    with Tracer().active() as recording:
        losses = _own_losses(graph, targets)
        if losses is None and logits is not None and logits.shape[:-1] == targets.shape:
            losses = cross_entropy(logits, targets, reduction="none")
    if losses is None:
        return graph, []
    outputs = {**graph.outputs, _LOSSES: losses, _TARGETS: targets}
    return replace(graph, body=(*graph.body, *recording.body), outputs=outputs), [WorstPassage()]


def _own_losses(graph: Graph, targets: Value) -> Value | None:
    """A second reader of the logits would keep a large head from being fused with its loss."""
    live = live_nodes(list(nodes(graph.body)), [graph.outputs[LOSS_SUM]])
    needed = {value for node in live for value in node.outputs}
    for call in calls(graph.body):
        if call.op == cross_entropy.id and call.tensors["target"] is targets:
            (losses,) = call.outputs
            if losses in needed and losses.shape == targets.shape:
                return losses
    return None


def worst_passages(scores: Scores, examples: Examples, codec: Codec) -> list[Passage]:
    """Those with the highest mean loss, and no two of one example."""
    kept = scores.rows[WorstPassage.name]
    counts = (~np.isnan(kept[:, 1:])).sum(1)
    means, scored = np.nansum(kept[:, 1:], 1) / np.maximum(counts, 1), np.flatnonzero(counts)
    sources, found = examples.by_source(), []
    for row in scored[np.argsort(-means[scored], kind="stable")[:SHOWN]].tolist():
        source = next(name for name, own in sources.items() if row in own)
        batch, start = examples.batch([row]), int(kept[row, 0])
        last = np.flatnonzero(batch[TARGETS][0] != IGNORED)[-1]
        ids = [*batch[TOKENS][0, : last + 1].tolist(), int(batch[TARGETS][0, last])]
        # The loss at a position is that of the next token.
        losses = np.full(len(ids) + _LENGTH, np.nan)
        losses[start + 1 : start + 1 + _LENGTH] = kept[row, 1:]
        shown = slice(max(start + 1 - _BEFORE, 0), start + 1 + _LENGTH + _AFTER)
        pieces = list(_pieces(codec, ids[shown], losses[shown]))
        found.append(Passage(source, row - sources[source].start, float(means[row]), pieces))
    return found


def _pieces(codec: Codec, ids: Sequence[int], losses: np.ndarray) -> Iterator[Piece]:
    """A token's text may depend on those before it, and may end inside a character."""
    start, shown = 0, ""
    for end in range(1, len(ids) + 1):
        text = codec.decode(ids[:end], skip_special_tokens=False)
        if text.endswith(_UNFINISHED) and end < len(ids):
            continue
        own = losses[start:end]
        yield Piece(text[len(shown) :], None if np.isnan(own).all() else float(np.nansum(own)))
        start, shown = end, text
