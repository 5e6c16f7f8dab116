"""From a benchmark's scores to its metrics, their intervals, and its attachments."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from plait.ops.types import IGNORED
from plait.pipelines.artifacts import Artifact, digest_json
from plait.pipelines.context import Context
from plait.pipelines.data.batches import Examples, Rows
from plait.pipelines.data.storage import rows_file, sources_of, stream_file
from plait.pipelines.data.task import task_of
from plait.pipelines.data.types import TARGETS, Dataset
from plait.pipelines.evaluation.classifier import classifier_page
from plait.pipelines.evaluation.passages import WorstPassage, worst_passages
from plait.pipelines.evaluation.scoring import Scores
from plait.pipelines.evaluation.worst import WORST_PAGE, worst_examples, worst_page
from plait.pipelines.metrics.catalogue import BYTES, F1
from plait.pipelines.metrics.evidence import EVIDENCE_FILE, SCORED_ROWS, Evidence
from plait.pipelines.models.model import Model
from plait.pipelines.store.digests import known_digest
from plait.pipelines.tokenization.codec import Codec

_AT_A_TIME = 256


@dataclass(frozen=True)
class Benchmark:
    """One model's scores on one split."""

    model: Artifact[Model]
    data: Artifact[Dataset]
    split: str
    examples: Examples
    scores: Scores
    name: str
    """What the metrics are reported under: the split's name, if it was held out."""

    def report(self, context: Context, results: Mapping[str, float]) -> None:
        evidence = self._evidence(results)
        results = {**results, "count": self.scores.count, **evidence.intervals()}
        for source, scores in self.scores.sources.items():
            own = {**scores.results(self.model.type.labels or ()), "count": scores.count}
            results |= {f"{source}/{name}": value for name, value in own.items()}
        results = {f"{self.name}/{name}": value for name, value in results.items()}
        context.report(results)
        evidence.save(context.attachment(EVIDENCE_FILE))
        if isinstance(self.examples, Rows):
            context.record(**{SCORED_ROWS: len(self.examples)})
        for name, page in self._pages(results):
            context.attachment(name).write_text(page, "utf-8")

    def _pages(self, results: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        scores, examples, labels = self.scores, self.examples, self.model.type.labels or ()
        worst, passages = [], []
        if isinstance(examples, Rows):
            if F1 in map(type, scores.metrics) and scores.rows[F1.name].ndim == 2:
                yield (
                    "classifier.html",
                    classifier_page(self.name, results, scores, labels, examples),
                )
                return
            worst = worst_examples(scores, examples, labels)
        if WorstPassage.name in scores.rows:
            passages = worst_passages(scores, examples, Codec.open(self.model.path))
        if worst or passages:
            title = f"{len(examples):,} {self.name} examples"
            names = [f"{self.name}/{metric.name}" for metric in scores.metrics]
            caption = f"The {len(worst)} with the highest loss."
            yield WORST_PAGE, worst_page(title, results, names, caption, worst, passages)

    def _evidence(self, results: Mapping[str, float]) -> Evidence:
        """Of the metrics that have a true value for each example."""
        rows, origins = {}, {}
        for metric in self.scores.metrics:
            values = self.scores.rows[metric.name]
            estimated = BYTES in metric.reads and not self.model.type.tokenizer
            result = results.get(metric.name, math.nan)
            if len(values) == len(self.examples) and not estimated and not math.isnan(result):
                rows[metric.name], origins[metric.name] = values, (metric.id, result)
        data = self.data.type
        tokenizer = data.tokenizer if data.scored_bytes.get(self.split) else None
        return Evidence(self.name, rows, origins, self._identity(), tokenizer or "")

    def _identity(self) -> str:
        data, examples = self.data, self.examples
        has_answers = data.type.labelled or task_of(data.type).head
        if isinstance(examples, Rows) and has_answers and data.type.tokenizer:
            digest = hashlib.sha256()  # A labelled text is the same whichever tokenizer cut it up.
            for part in _parts(examples):
                digest.update(json.dumps(examples.raw(part), sort_keys=True).encode())
            return digest.hexdigest()
        sources = sources_of(data, self.split).values()
        files = (
            (stream_file if s.type.document else rows_file)(s.path, self.split) for s in sources
        )
        # The counts tell where a stream was cut into windows.
        counts = hashlib.sha256(self.scores.rows["loss"][:, 1].tobytes()).hexdigest()
        return digest_json([*map(known_digest, files), counts])


def bytes_by_example(
    model: Artifact[Model], data: Dataset, split: str, examples: Examples
) -> np.ndarray:
    """The UTF-8 size of the text that each example's targets stand for."""
    measure = Codec.open(model.path).count_bytes if model.type.tokenizer else len
    targets = (row for part in _parts(examples) for row in examples.batch(part)[TARGETS])
    sizes = np.array([measure(row[row != IGNORED].tolist()) for row in targets])
    # Decoding may not give back every space, so the exact total is shared out in proportion.
    return sizes * (data.scored_bytes[split] / max(1, sizes.sum()))


def _parts(examples: Examples) -> Iterator[range]:
    size = len(examples)
    return (range(i, min(i + _AT_A_TIME, size)) for i in range(0, size, _AT_A_TIME))
