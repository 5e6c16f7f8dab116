"""Binds a model's inputs to a data set's columns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from plait.errors import InputError, suggest
from plait.ops.graph import Graph
from plait.ops.padding import padding_reader
from plait.ops.sizes import show
from plait.ops.types import category
from plait.pipelines.data.batches import Batch, Examples, require_split
from plait.pipelines.data.task import task_of
from plait.pipelines.data.types import Dataset
from plait.pipelines.models.labels import renumbering
from plait.pipelines.models.media import check_media
from plait.pipelines.models.model import Model


def check_feed(model: Model, graph: Graph, data: Dataset, *splits: str) -> None:
    """Refuse data that lacks a split or a column that `graph` needs, or has another tokenizer."""
    for split in splits:
        require_split(data, split)
    check_media(model, graph, data)
    for name, value in graph.inputs.items():
        key, place = model.columns[name], f"model.inputs.{name}"
        if key not in data.columns:
            hint = suggest(key, data.columns)
            if (task := task_of(data)).head and not model.has_head:
                hint = (
                    f"the task {task.name!r} needs its head: give model.build the data, as "
                    "experiment=classify does, and a model that declares its body_outputs"
                )
            raise InputError(f"the data has no column {key!r}", place=place, hint=hint)
        column = data.columns[key]
        shape = ("batch", *("ragged" if n is None else n for n in column.shape))
        fits = len(shape) == value.ndim and all(
            found in (wanted, 0) or not isinstance(wanted, int)  # 0 is not known until a run.
            for wanted, found in zip(value.shape, shape, strict=True)
        )
        if not (column.numeric and fits and category(column.dtype) <= category(value.dtype)):
            found = f"{column.dtype}{show(shape)}"  # type: ignore[arg-type]
            raise InputError(f"is {value.type}, but the column {key!r} is {found}", place=place)
    if data.framing.pair and model.for_pairs(pairs=True).spec.inputs != model.spec.inputs:
        raise InputError(
            "the rows are pairs, but the model is not told which text each token is from",
            hint="give model.build the data, as pipeline=evaluate does",
        )
    _check_padding(model, graph, data)
    own = model.tokenizer and model.tokenizer.digest
    if own and data.tokenizer and own != data.tokenizer:
        raise InputError(
            "the data was encoded with another tokenizer than the model's",
            hint="give the model as the `tokenizer` input of tokenizer.encode",
        )
    renumbering(model, data)


def _check_padding(model: Model, graph: Graph, data: Dataset) -> None:
    if data.document:  # Its windows all have one length.
        return
    columns = {name: model.columns[name] for name in graph.inputs}
    ragged = {name: key for name, key in columns.items() if data.columns[key].ragged}
    padding = {name: data.padding.get(key, 0) for name, key in ragged.items()}
    masks = [name for name, key in ragged.items() if data.columns[key].dtype == "bool"]
    if culprit := padding_reader(graph, padding, masks):
        given = ", ".join(mask for mask, key in data.masks.items() if key in ragged.values())
        raise InputError(
            "reads the padding of a ragged axis, so a row's result would depend on its batch",
            place=str(culprit),
            hint=f"add the mask ({given or 'NAME_mask'}) to the inputs and leave the padding out "
            "with it: pooling.sequence, objective.mean and the attention ops take one",
        )


def check_context(model: Model, context: int | None, place: str) -> int | None:
    if context and (longest := model.longest_context) and context > longest:
        raise InputError(f"is {context}, but the model takes {longest} tokens", place=place)
    return context or model.context


def require_window(window: int | None, data: Dataset, place: str) -> None:
    if data.document and not window:
        hint = "a continuous text is cut into windows of that many tokens"
        raise InputError("is needed, as the model states no context", place=place, hint=hint)


class Feed:
    """Makes a graph's inputs of a batch of columns."""

    def __init__(
        self, model: Model, data: Dataset, examples: Examples, bucket: Callable[[int], int]
    ) -> None:
        self.columns = {name: name for name in examples.added} | model.columns
        self.token_inputs = [n for n, key in self.columns.items() if key in examples.counted]
        self._padding, self._bucket, self._context = examples.padding, bucket, model.context
        self._renumbering = renumbering(model, data)
        self._ragged = not data.document

    def __call__(self, batch: Batch) -> Batch:
        batch = batch | {name: ids[batch[name]] for name, ids in self._renumbering.items()}
        return {n: self._padded(key, batch[key]) for n, key in self.columns.items() if key in batch}

    def _padded(self, column: str, array: np.ndarray) -> np.ndarray:
        """Longer, if the backend compiles for each shape and so wants few of them."""
        if not (self._ragged and column in self._padding):
            return array
        length = array.shape[1]
        wanted = self._bucket(length)
        if self._context:
            wanted = min(wanted, self._context)
        margins = [(0, 0), (0, max(wanted - length, 0))] + [(0, 0)] * (array.ndim - 2)
        return np.pad(array, margins, constant_values=self._padding[column])
