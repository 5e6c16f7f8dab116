"""A stored model as a function: from texts, or arrays, to what its task predicts."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from plait.backends.interface import Backend
from plait.errors import InputError
from plait.ops.graph import Arrays
from plait.ops.passes import select
from plait.ops.schema import Config, validate
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.task import Cells, find_task
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.sampling import Sampling
from plait.pipelines.models.folder import open_model, weights_of
from plait.pipelines.models.media import check_samples
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.examples import RowEncoder


class Usage(Config):
    """How a run fed its model, which the model's own folder may not say."""

    framing: Framing = Framing()
    pad_to: int | None = None
    pad_id: int = 0
    imports: tuple[str, ...] = ()


class Predictor:
    """A model on a backend. It is the `LoadedModel` that its task predicts with."""

    def __init__(self, folder: Path, backend: Backend, usage: Usage) -> None:
        stored = open_model(folder)
        # A model that a run only scored is served as it was scored.
        self.model = stored.type.model_copy(update={"framing": usage.framing})
        self.model = self.model.for_pairs(pairs=usage.framing.pair)
        self.task, self.labels = find_task(self.model.task), self.model.labels or ()
        self._arrays, self._backend, self._usage = weights_of(stored), backend, usage
        self._codec = Codec.open(folder) if self.task.reads_text else None
        self._forward = cache(self._compile)
        self._writer = lru_cache(maxsize=1)(self._new_writer)

    def __call__(self, inputs: Cells, options: Cells | None = None) -> Mapping[str, Any]:
        """`inputs` has a column for each role that the task is given, or else the model's own."""
        options = {**self.task.options(self.model.framing), **(options or {})}
        return self.task.predict(self, inputs, options)

    def outputs(self, inputs: Cells, names: Sequence[str]) -> Mapping[str, Any]:
        """With no names, all of them."""
        forward = self._forward(tuple(names))
        if not self.task.reads_text:
            check_samples(self.model.media, inputs)
            return forward(inputs)
        # One at a time, so that a text's answer does not depend on those that came with it.
        rows = (dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True))
        results = [forward(self._batch_of_one(row)) for row in rows]
        return {name: [result[name][0] for result in results] for name in names}

    def generate(self, prompts: Sequence[str], options: Cells) -> list[str]:
        settings = dict(options)
        if (seed := settings.pop("seed", 0)) < 0:
            raise InputError("cannot be negative", place="params.seed")
        # An option's default cannot be null, so a value that has no effect stands for it.
        for name, unset in (("top_k", 0), ("top_p", 1.0)):
            if settings.get(name) == unset:
                del settings[name]
        writer = self._writer(validate(Sampling, settings, "params"))
        return writer.write(prompts, seed)

    def _new_writer(self, settings: Sampling) -> Writer:
        assert self._codec
        return Writer(self.model, self._arrays, self._codec, self._backend, settings)

    def _compile(self, names: tuple[str, ...]) -> Callable[[Cells], Arrays]:
        """A function from a batch's columns to these outputs."""
        whole, columns = self.model.graph(), self.model.columns
        graph = select(whole, names or whole.outputs)
        call = self._backend.bind(self._backend.fitted(graph, self._arrays), self._arrays)
        return lambda batch: call({name: batch[columns[name]] for name in graph.inputs}, 0)

    def _batch_of_one(self, row: Cells) -> Arrays:
        assert self._codec
        usage = self._usage
        encoder = RowEncoder(self._codec, usage.framing, self.labels)
        (encoded,) = self.task.encode([row], encoder)
        if encoded is None:
            raise InputError(f"the task leaves out the row {reprlib.repr(row)}")
        batch = {r: np.array([row[r]], c.dtype) for r, c in self.task.given.items() if c.numeric}
        limits = (usage.framing.max_length, usage.pad_to, self.model.context)
        for name, ids in encoded.items():
            length = len(ids) if usage.framing.truncate else max(len(ids), encoder.longest)
            if length > (most := min(filter(None, limits), default=length)):
                text = str(next(iter(row.values())))[:40]
                raise InputError(
                    f"the text {text!r}... has {length:,} tokens, but the model takes {most:,}",
                    hint="shorten it, or train with max_length and truncate on tokenizer.encode",
                )
            column, width = self.task.columns[name], usage.pad_to or len(ids)
            pad = usage.pad_id if column.pad is None else column.pad
            batch[name] = np.full((1, width, *ids.shape[1:]), pad)
            batch[name][0, : len(ids)] = ids
            batch[column.mask] = np.arange(width)[None] < len(ids)
        return batch
