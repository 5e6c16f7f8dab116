"""Sentence embeddings, trained on pairs of texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from plait.errors import InputError
from plait.pipelines.data.task import (
    NO_TOKEN,
    Cells,
    Encoded,
    Encoder,
    LoadedModel,
    PerToken,
    Task,
    task,
)

_EMBEDDING = """
pooling: mean
normalize: false
similarity_scale: 20.0
inputs: {tokens: {dtype: int64, shape: [batch, time, texts]}}
feeds: {tokens: apart.ids, mask: apart.mask}
graph:
  apart: {op: masking.unstack, in: tokens}
  vectors: {op: pooling.sequence, in: [hidden, apart.mask], config: {mode: $pooling}}
  unit: {op: math.normalize, in: vectors, when: $normalize}
  embedding: {op: shape.take, in: [unit, apart.rows]}
outputs: {embedding: embedding, loss: objective.loss}
"""
_IN_BATCH = """
graph: {objective: {op: objective.in_batch, in: embedding, config: {scale: $similarity_scale}}}
outputs: {accuracy: objective.accuracy}
"""
_BY_TARGET = """
inputs: {target: {shape: [batch]}}
graph:
  objective: {op: objective.cosent, in: [embedding, target], config: {scale: $similarity_scale}}
outputs: {value: objective.cosine}
"""


@task("embed")
class Embed(Task):
    """A row's first text is to lie nearest to its second, of all in the batch and any third."""

    text_columns: ClassVar[tuple[int, ...]] = (2, 3)
    columns = {"tokens": PerToken(pad=NO_TOKEN, shape=(None,))}
    head = {"hidden": (_EMBEDDING, _IN_BATCH)}
    predicts = {"embedding": list[float]}

    def encode(self, rows: Sequence[Cells], encoder: Encoder) -> Sequence[Encoded]:
        texts = [row["text"] for row in rows]
        return encoder.side_by_side([[text] if isinstance(text, str) else text for text in texts])

    def predict(self, model: LoadedModel, inputs: Cells, options: Cells) -> Mapping[str, Any]:
        rows = model.outputs(inputs, ["embedding"])["embedding"]
        if len(rows[0]) == 1:
            return {"embedding": [vector.tolist() for (vector,) in rows]}
        if len(rows[0]) > 2:
            raise InputError("has three texts", hint="name one to embed, or two to compare")
        first, second = np.array(rows, np.float64).swapaxes(0, 1)
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return {"cosine": (first * second).sum(1) / lengths}


@task("embed_similarity")
class EmbedSimilarity(Embed):
    """The higher a pair's target, the nearer its two texts are to lie."""

    variant_of = "embed"
    answers = {"target": Task.NUMBER}
    text_columns = (2,)
    head = {"hidden": (_EMBEDDING, _BY_TARGET)}
    metrics = ("spearman", "pearson")
