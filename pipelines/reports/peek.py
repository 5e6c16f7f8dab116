"""One batch in words: each row decoded, with what is scored marked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from plait.errors import InputError
from plait.ops.segments import SEGMENTS
from plait.ops.types import IGNORED
from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.batches import Batch, Examples, open_split
from plait.pipelines.data.media.augmentation import augmented
from plait.pipelines.data.packed import open_training
from plait.pipelines.data.sampler import Sampler
from plait.pipelines.data.storage import read_rows, rows_file
from plait.pipelines.data.task import NO_TOKEN, task_of, token_columns
from plait.pipelines.data.types import LABEL, LABEL_FLAGS, TRAIN, Dataset
from plait.pipelines.evaluation.questions import QuestionStep
from plait.pipelines.inference.prompts import Prompter
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.scheduling.trial import Trial
from plait.pipelines.store import Store
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.training.settings import Training

OPEN, CLOSE, BETWEEN_SEGMENTS = "⟦", "⟧", "‖"
_SCORED_ROWS = 16


def step_to_peek_at(plan: Plan) -> PlannedStep:
    """The first that trains or, failing that, the first that scores."""
    readers = [p for p in plan.steps.values() if p.step.scored_split() and "data" in p.inputs]
    if not readers:
        raise InputError("no step of this pipeline trains or scores a model")
    return next((planned for planned in readers if planned.step.trains), readers[0])


def plan_for_data(plan: Plan, planned: PlannedStep) -> Plan:
    """Only the steps that make its data and, for a benchmark's prompts, its model."""
    wanted = [_examples_of(plan, planned)]
    wanted += [planned.inputs["model"]] if isinstance(planned.step, QuestionStep) else []
    needed = {name for last in wanted for name in (last, *plan.ancestors(last))}
    steps = {name: step for name, step in plan.steps.items() if name in needed}
    return replace(plan, steps=steps, types={name: plan.types[name] for name in steps})


def _examples_of(plan: Plan, planned: PlannedStep) -> str:
    """From before any step that only adds a model's scores to them, which could take hours."""
    source = plan.steps[planned.inputs["data"]]
    adds_scores = source.step.uses_backend and source.step.keeps_examples(plan.types[source.name])
    return _examples_of(plan, source) if adds_scores else source.name


def peek_at(
    plan: Plan, planned: PlannedStep, done: Trial, store: Store, update: int
) -> Peek | Questions:
    """`done` has run `plan_for_data`."""
    made = {name: store.verified(record) for name, record in done.records.items()}
    data, step, seed = (
        made[source := _examples_of(plan, planned)],
        planned.step,
        planned.setting.seed,
    )
    split = step.scored_split() or TRAIN
    title = f"the first {split} examples of {planned.name}"
    if isinstance(step, QuestionStep):
        rows = list(read_rows(rows_file(data.path, split)))
        prompter, prompts, separator = step.prompted(
            made[planned.inputs["model"]], data, rows, seed
        )
        answers = [separator + step.right_answer(row) for row in rows]
        return Questions(title, prompts, answers, prompter)
    types = plan.retyped({name: artifact.type for name, artifact in made.items()})
    context = getattr(step, "context", None)
    context = context or getattr(types.get(planned.inputs.get("model", "")), "context", None)
    if isinstance(step, Training):
        examples = open_training(data, context, isolated=step.isolated)
        batch = _training_batch(examples, step, seed, update)
        title = f"update {update:,} of {planned.name}"
    else:
        examples = open_split(data, split, context=context, stride=getattr(step, "stride", None))
        batch = examples.batch(range(min(len(examples), _SCORED_ROWS)))
    return Peek(title, batch, data.type, _codec(plan, source, made))


@dataclass(frozen=True)
class Questions:
    """A benchmark's prompts in full, with the right answer to each."""

    title: str
    prompts: Sequence[str]
    answers: Sequence[str]
    prompter: Prompter

    def __len__(self) -> int:
        return len(self.prompts)

    def summary(self) -> str:
        return self.title

    def row(self, index: int, *, as_tokens: bool = False) -> Iterator[tuple[str, str]]:
        [ids], codec = self.prompter.encode([self.prompts[index]]), self.prompter.codec
        text = codec.decode(ids, skip_special_tokens=False)
        text = " ".join(str(codec.pipeline.id_to_token(n)) for n in ids) if as_tokens else text
        yield f"prompt ({len(ids):,} tokens)", f"{text}{OPEN}{self.answers[index]}{CLOSE}"


@dataclass(frozen=True)
class Peek:
    """A batch, and what is needed to read it."""

    title: str
    batch: Batch
    data: Dataset
    codec: Codec | None

    def __len__(self) -> int:
        return len(next(iter(self.batch.values())))

    def summary(self) -> str:
        shapes = (f"{name} {array.dtype}{list(array.shape)}" for name, array in self.batch.items())
        return f"{self.title}: {', '.join(shapes)}"

    def row(self, index: int, *, as_tokens: bool = False) -> Iterator[tuple[str, str]]:
        """A name and a text for each thing that the row has."""
        row = {name: array[index] for name, array in self.batch.items()}
        per_token = token_columns(self.data) if self.codec else {}
        answers = [name for name, how in per_token.items() if how.pad == IGNORED]
        texts = [name for name, how in per_token.items() if how.pad in (None, NO_TOKEN)]
        for name in texts:
            mask = per_token[name].mask
            own = [row[each] for each in answers if per_token[each].mask == mask]
            yield from self._sequences(
                name, row[name], own[0] if own else None, row, mask, as_tokens
            )
        for name in (name for name in self.data.columns if name in row):
            if name not in (*texts, *answers, *self.data.masks):
                masks = (row[mask] for mask, of in self.data.masks.items() if of == name)
                real = row[per_token[name].mask] if name in per_token else next(masks, None)
                yield name, self._value(name, row[name] if real is None else row[name][real])

    def _sequences(
        self,
        name: str,
        ids: np.ndarray,
        targets: np.ndarray | None,
        row: Batch,
        mask: str,
        as_tokens: bool,
    ) -> Iterator[tuple[str, str]]:
        """A column may hold several sequences side by side."""
        targets = np.full_like(ids, IGNORED) if targets is None else targets
        for place in np.ndindex(ids.shape[1:]):
            own, wanted = ids[:, *place], targets[:, *place]
            real, scored = row[mask] & (own != NO_TOKEN), np.flatnonzero(wanted != IGNORED)
            if place and len(scored):  # What follows only brings it to the others' length.
                real[scored[-1] + 1 :] = False
            starts = np.flatnonzero(np.diff(row.get(SEGMENTS, real)[real])) + 1
            parts = zip(np.split(own[real], starts), np.split(wanted[real], starts), strict=True)
            text = BETWEEN_SEGMENTS.join(self._marked(*part, as_tokens) for part in parts)
            counts = {"tokens": real.sum(), "scored": len(scored), "of padding": (~real).sum()}
            summary = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
            yield f"{name}{list(place) or ''} ({summary})", text

    def _marked(self, ids: np.ndarray, targets: np.ndarray, as_tokens: bool) -> str:
        tokens, scored = ids.tolist(), (targets != IGNORED).tolist()
        are_next = ((targets[:-1] == ids[1:]) | (targets[:-1] == IGNORED)).all()
        if any(scored) and (self.data.labels or not are_next):  # Each token has a class.
            labels = dict(enumerate(self.data.labels or ()))
            names = [labels.get(n, str(n)) if n != IGNORED else None for n in targets.tolist()]
            pairs = zip(self._spelt(tokens), names, strict=True)
            return " ".join(
                f"{token}{OPEN}{name}{CLOSE}" if name else token for token, name in pairs
            )
        # A target is the next token, so the last one is not among the inputs.
        if any(scored[-1:]):
            tokens.append(int(targets[-1]))
        marks, texts, end = [False, *scored][: len(tokens)], [], 0
        for mark, run in groupby(marks):
            start, end = end, end + len(list(run))
            text = self._between(tokens, start, end, as_tokens)
            texts.append(f"{OPEN}{text}{CLOSE}" if mark else text)
        return (" " if as_tokens else "").join(texts)

    def _between(self, tokens: list[int], start: int, end: int, as_tokens: bool) -> str:
        """A token's text may depend on those before it."""
        assert self.codec
        if as_tokens:
            return " ".join(self._spelt(tokens[start:end]))
        before, whole = (
            self.codec.decode(tokens[:n], skip_special_tokens=False) for n in (start, end)
        )
        return whole[len(before.rstrip("\N{REPLACEMENT CHARACTER}")) :]

    def _spelt(self, tokens: Sequence[int]) -> list[str]:
        assert self.codec
        return [self.codec.pipeline.id_to_token(token) or f"<{token}>" for token in tokens]

    def _value(self, name: str, value: np.ndarray) -> str:
        labels = self.data.labels or ()
        is_answer = name in (LABEL_FLAGS, *task_of(self.data).answers)
        if name == LABEL_FLAGS:
            text = ", ".join(label for label, holds in zip(labels, value, strict=True) if holds)
        elif name == LABEL and self.data.labelled:
            text = labels[value]
        elif value.ndim > 1:
            text = f"{list(value.shape)}, from {value.min():g} to {value.max():g}"
        else:
            text = np.array2string(value, max_line_width=2**20, threshold=64, precision=4)
        return f"{OPEN}{text}{CLOSE}" if is_answer else text


def _training_batch(examples: Examples, settings: Training, seed: int, update: int) -> Batch:
    weights = settings.weights(list(examples.sources))
    drawn = Sampler(examples, seed, settings.batch_size, weights).draw(update)
    batch = examples.training_batch(drawn)
    return augmented(batch, settings.augment, seed, update, np.arange(len(drawn)))


def _codec(plan: Plan, data: str, made: dict[str, Artifact[Any]]) -> Codec | None:
    """The tokenizer that the data was encoded with."""
    steps = (plan.steps[name] for name in (data, *plan.ancestors(data)))
    source = next((step.inputs["tokenizer"] for step in steps if "tokenizer" in step.inputs), None)
    return Codec.open(made[source].path) if source else None
