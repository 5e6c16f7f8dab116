"""A stored model as a function: from texts, or arrays, to what its task predicts."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from plait.backends.interface import Backend
from plait.errors import InputError
from plait.ops.graph import Arrays
from plait.ops.passes import select
from plait.ops.schema import Config, validate
from plait.pipelines.building.locating import Source, locate
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.task import Cells, PerToken, find_task
from plait.pipelines.data.types import TOKEN_TYPES, Column
from plait.pipelines.huggingface.image_processor import PROCESSOR_FILE
from plait.pipelines.inference.forward import Forward
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.sampling import Sampling
from plait.pipelines.models.media import check_samples
from plait.pipelines.tokenization.examples import RowEncoder

_BATCH_SIZE = 32
FIRST_ROW = "first_row"
"""An option: how many prompts came before these, so that each has random draws of its own."""


class Usage(Config):
    """How a run fed its model, which the model's own folder may not say."""

    framing: Framing = Framing()
    pad_to: int | None = None
    pad_id: int = 0
    imports: tuple[str, ...] = ()


class Predictor:
    """A model on a backend. It is the `LoadedModel` that its task predicts with."""

    def __init__(
        self, source: Source | Path, backend: Backend, usage: Usage, batch_size: int | None = None
    ) -> None:
        source = locate(str(source)) if isinstance(source, Path) else source
        stored = source.model()
        # A model that a run only scored is served as it was scored.
        self.model = stored.model_copy(update={"framing": usage.framing})
        self.task, self.labels = find_task(self.model.task), self.model.labels or ()
        self._batch_size, self._backend, self._usage = batch_size, backend, usage
        self._arrays = source.weights(stored)
        self._codec = source.codec if self.task.reads_text else None
        if self.task.reads_text and not self._codec:
            raise InputError(f"{source.repository.name} has no tokenizer")
        self._forward = cache(self._compile)
        self._writer = lru_cache(maxsize=1)(self._new_writer)

    def __call__(self, inputs: Cells, options: Cells | None = None) -> Mapping[str, Any]:
        """`inputs` has each column of `given`: a list of rows or, for numbers, one whole batch."""
        return self.task.predict(self, inputs, {**self.options, **(options or {})})

    @property
    def options(self) -> dict[str, Any]:
        return self.task.options(self.model.framing)

    @property
    def option_types(self) -> dict[str, type]:
        """Of all that a caller may set. Some settings of generation have no default to show."""
        more = {"stop": str, "repetition_penalty": float, "own_settings": bool}
        usual = {name: type(value) for name, value in self.options.items()}
        return usual | more if self.takes_prompts else usual

    @property
    def batch_size(self) -> int:
        return self._batch_size or _BATCH_SIZE

    @property
    def takes_prompts(self) -> bool:
        return "chat" in self.options

    @cached_property
    def given(self) -> dict[str, Column]:
        """The task's roles or, if it has none, the columns of numbers that the graph needs."""
        if self.task.given:
            return dict(self.task.given)
        if self.task.takes_files and not self.model.media:
            hint = f"give its folder a {PROCESSOR_FILE}"
            raise InputError("the model does not say how images are prepared for it", hint=hint)
        if self.model.tokenizer and not any("loss" in name for name in self.model.spec.outputs):
            raise InputError(
                "the model is only a body, with no head to predict with",
                hint="give it one by training, as experiment=classify or experiment=embed does",
            )
        whole, columns = self.model.graph(), self.model.columns
        graph = whole if self.task.predicts else select(whole, self._row_outputs)
        inputs = {columns[name]: value for name, value in graph.inputs.items()}
        made = {*self.task.answers, *(f"{name}_mask" for name in inputs)}
        return {
            name: Column(
                dtype=value.dtype,
                shape=tuple(size if isinstance(size, int) else None for size in value.shape[1:]),
            )
            for name, value in inputs.items()
            if name not in made
        }

    def check(self, inputs: Cells, options: Cells) -> None:
        """Refuse what a call would, such as a text that is too long, without running the model."""
        if self.takes_prompts:
            writer = self._writer(_sampling({**self.options, **options}))
            for prompt in next(iter(inputs.values())):
                writer.encode(prompt)
        else:
            self._rows(inputs)

    def outputs(self, inputs: Cells, names: Sequence[str]) -> Mapping[str, Any]:
        """With no names, all that a batch gives, or those that need the least of a row."""
        if not self.task.given and all(isinstance(each, np.ndarray) for each in inputs.values()):
            check_samples(self.model.media, inputs)
            return self._forward(tuple(names), False).on_batch(inputs)
        rows = self._rows(inputs)
        forward = self._forward(tuple(names or self._row_outputs), TOKEN_TYPES in rows[0])
        return forward.on_rows(rows, self.batch_size, self.model.context)

    def generate(self, prompts: Sequence[str | Conversation], options: Cells) -> list[str]:
        if (seed := options.get("seed", 0)) < 0:
            raise InputError("cannot be negative", place="params.seed")
        return self._writer(_sampling(options)).write(
            prompts, seed, first=options.get(FIRST_ROW, 0)
        )

    def _new_writer(self, settings: Sampling) -> Writer:
        assert self._codec
        model, weights, rows = self.model, self._arrays, self._batch_size
        return Writer(model, weights, self._codec, self._backend, settings, batch_size=rows)

    @cached_property
    def _row_outputs(self) -> list[str]:
        """Those with a value for each row that need the fewest inputs, and so need no targets."""
        graph = self.model.graph()
        rows = {value.shape[:1] for value in graph.inputs.values()}
        computed = {n: v for n, v in graph.outputs.items() if v not in {*graph.inputs.values()}}
        names = [name for name, value in computed.items() if value.ndim and value.shape[:1] in rows]
        sums = [name for name in names if name.endswith(".sum")]
        names = [name for name in names if not name.endswith((".sum", ".count"))] or sums
        if not names:
            raise InputError("none of the model's outputs has a value for each row")
        needs = {name: select(graph, [name]).inputs.keys() for name in names}
        fewest = min(needs.values(), key=len)
        return [name for name in names if needs[name] <= fewest]

    def _compile(self, names: tuple[str, ...], pairs: bool) -> Forward:
        model, pad_id = self.model.for_pairs(pairs=pairs), self._usage.pad_id
        whole = model.graph()
        ragged = {n: PerToken(0, f"{n}_mask") for n, column in self.given.items() if column.ragged}
        ragged |= self.task.columns if self.task.reads_text else {}
        graph = select(whole, names or whole.outputs)
        return Forward(graph, model.columns, ragged, pad_id, self._arrays, self._backend)

    def _rows(self, inputs: Cells) -> list[Arrays]:
        """Each row's columns of numbers."""
        rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
        numbers = {name: column for name, column in self.given.items() if column.numeric}
        arrays = [{n: np.asarray(row[n], c.dtype) for n, c in numbers.items()} for row in rows]
        if self.task.reads_text:
            return [own | tokens for own, tokens in zip(arrays, self._encoded(rows), strict=True)]
        for row in arrays:
            check_samples(self.model.media, row)
        return arrays

    def _encoded(self, rows: Sequence[Cells]) -> list[Arrays]:
        assert self._codec
        framing, found = self._usage.framing, []
        most = min(
            filter(None, (framing.max_length, self._usage.pad_to, self.model.context)), default=0
        )
        for row in rows:
            encoder = RowEncoder(self._codec, framing, self.labels)
            (encoded,) = self.task.encode([row], encoder)
            if encoded is None:
                raise InputError(f"the task leaves out the row {reprlib.repr(row)}")
            if framing.pair and TOKEN_TYPES not in encoded:
                hint = "name both columns, as in --column A --column B"
                raise InputError("is one text, but the model was trained on pairs", hint=hint)
            length = max([*map(len, encoded.values()), 0 if framing.truncate else encoder.longest])
            if 0 < most < length:
                text = str(next(iter(row.values())))[:40]
                raise InputError(
                    f"the text {text!r}... has {length:,} tokens, but the model takes {most:,}",
                    hint="shorten it, give `plait predict` --truncate, or train with max_length "
                    "and truncate on tokenizer.encode",
                )
            found.append({name: np.asarray(ids) for name, ids in encoded.items()})
        return found


def _sampling(options: Cells) -> Sampling:
    settings = {name: value for name, value in options.items() if name not in ("seed", FIRST_ROW)}
    # An option's default cannot be null, so a value that has no effect stands for it.
    for name, unset in (("top_k", 0), ("top_p", 1.0)):
        if settings.get(name) == unset:
            del settings[name]
    return validate(Sampling, settings, "params")
