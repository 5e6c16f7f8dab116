"""The two steps that come before train.fit in preference tuning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveFloat

from plait.backends.selection import open_backend, traits_of
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.types import IGNORED, Precision
from plait.pipelines.artifacts import Artifact, ArtifactType
from plait.pipelines.building.build import Build
from plait.pipelines.building.locating import locate
from plait.pipelines.context import Context, Setting
from plait.pipelines.data import storage
from plait.pipelines.data.task import Cells
from plait.pipelines.data.types import Column, Dataset
from plait.pipelines.inference.likelihood import Likelihood, Scoring
from plait.pipelines.inference.next_token import NextToken
from plait.pipelines.inference.prompts import Pair
from plait.pipelines.models.edits.editing import Edited, EditStep
from plait.pipelines.models.folder import weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.models.preference import PAIR_TARGETS, PAIR_TOKENS, REFERENCE
from plait.pipelines.step import Step, step


@step("model.dpo")
class Dpo(EditStep):
    """Have a language model trained and scored by DPO's loss, with its dropout off."""

    seeded = False

    beta: PositiveFloat = Field(0.1, allow_inf_nan=False)
    """The higher it is, the nearer the model is kept to the reference."""

    def edit(self, model: Model) -> Edited:
        NextToken.of(model)
        return Edited(model.model_copy(update={"dpo_beta": self.beta}), ["the loss"])


@step("dpo.reference")
class Reference(Step):
    """Add to each encoded preference pair how likely the reference model finds its two replies."""

    seeded = False
    uses_backend = True
    runs = ("source",)

    source: str | None = Field(None, min_length=1)
    """The reference, if it is not the input `model`: a hub name, a folder or a run."""
    precision: Precision = "fp32"

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        source = self.source and Build(source=self.source).identity({})
        return {"source": source, "precision": self.precision}

    def reads(self) -> list[Path]:
        return Build(source=self.source).reads()

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        return Scoring.of(self._reference(inputs["model"]), self.precision).graphs

    def keeps_examples(self, gives: ArtifactType) -> bool:
        return True

    def check(self, setting: Setting, model: Model, data: Dataset) -> Dataset:
        if PAIR_TOKENS not in data.columns or data.sources:
            raise InputError(
                "the input `data` is not one set of encoded preference pairs",
                hint="connect tokenizer.encode, of data that has data.task=dpo",
            )
        tokenizer = self._reference(model).tokenizer
        if tokenizer and tokenizer.digest and data.tokenizer not in (None, tokenizer.digest):
            raise InputError("the data was encoded with another tokenizer than the reference's")
        for graph in self.graphs_run(setting, {"model": model}):
            traits_of(setting.backend).refuse_unsupported(graph)
        columns = {**data.columns, REFERENCE: Column(dtype="float32", shape=(2,))}
        return data.model_copy(update={"columns": columns})

    def run(self, context: Context, model: Artifact[Model], data: Artifact[Dataset]) -> Dataset:
        scored, reference = self.check(context, model.type, data.type), self._reference(model.type)
        weights = locate(self.source).weights(reference) if self.source else weights_of(model)
        backend = open_backend(context.backend)
        context.record(device=backend.device)
        engine = Likelihood(reference, weights, backend, self.precision)
        added = storage.schema_of({REFERENCE: scored.columns[REFERENCE]}).field(0)
        done, total = 0, sum(size or 0 for size in scored.splits.values())
        for split in scored.splits:
            source, target = (storage.rows_file(f, split) for f in (data.path, context.output))
            with storage.open_chunks(source) as chunks:
                schema = chunks.schema.append(added)
            with storage.write_batches(target, schema) as file:
                for chunk in storage.read_batches(source):
                    scores = _scores(engine, chunk.select([PAIR_TOKENS, PAIR_TARGETS]).to_pylist())
                    file.write_batch(
                        chunk.append_column(added, pa.array(scores.tolist(), added.type))
                    )
                    context.progress(done := done + len(chunk), total)
        return scored

    def _reference(self, model: Model) -> Model:
        return locate(self.source).model() if self.source else model


def _scores(engine: Likelihood, rows: Sequence[Cells]) -> np.ndarray:
    """[rows, 2]."""
    parts = [
        (number, side, pair)
        for number, row in enumerate(rows)
        for side in (0, 1)
        for pair in _scored_parts(row[PAIR_TOKENS][side::2], row[PAIR_TARGETS][side::2])
    ]
    totals = np.zeros((len(rows), 2))
    for (number, side, _), score in zip(parts, engine([pair for *_, pair in parts]), strict=True):
        totals[number, side] += score.log_likelihood
    return totals


def _scored_parts(tokens: list[int], targets: list[int]) -> Iterator[Pair]:
    """A reply may be several turns, with a tool's results between them."""
    edges = np.flatnonzero(np.diff(np.not_equal(targets, IGNORED), prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        yield Pair(tokens[: start + 1], targets[start:end])
