"""What the benchmarks on a user's own file share: prompts, few-shot examples and the report."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import NonNegativeInt, field_validator

from plait.backends.interface import Backend
from plait.backends.selection import open_backend, traits_of
from plait.errors import InputError
from plait.pipelines.artifacts import Artifact, Files, digest_json
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.batches import require_split
from plait.pipelines.data.conversations import CONVERSATION, Conversation
from plait.pipelines.data.storage import read_rows, rows_file
from plait.pipelines.data.task import Cells, find_task
from plait.pipelines.data.types import TRAIN, VALIDATION, Dataset
from plait.pipelines.evaluation.milestones import BenchmarkStep
from plait.pipelines.evaluation.worst import Example, worst_page
from plait.pipelines.inference.prompts import Prompter, check_prompting
from plait.pipelines.inference.sampling import Typed
from plait.pipelines.metrics.evidence import EVIDENCE_FILE, SCORED_ROWS, Evidence
from plait.pipelines.metrics.metric import find_metric
from plait.pipelines.models.model import Model
from plait.pipelines.models.trained_on import held_out
from plait.pipelines.tokenization.codec import Codec

ANSWERS_FILE, MISTAKES_PAGE = "answers.jsonl", "mistakes.html"
_SLOT, _MISTAKES_SHOWN = "{prompt}", 100


class Verdict(NamedTuple):
    """What the model made of one row."""

    sums: Mapping[str, float]
    """The row's value for each metric, by the metric's id."""
    answer: Mapping[str, object]
    """For `ANSWERS_FILE` and the page of mistakes."""
    mistake: float | None
    """How bad it is, if the answer is wrong."""


@dataclass(frozen=True)
class Exam:
    """One model, and the rows that it is to answer."""

    context: Context
    model: Artifact[Model]
    backend: Backend
    prompter: Prompter
    rows: list[Cells]
    prompts: list[str]
    """Each row's, in full: with its examples, and through any chat template."""
    separator: str
    """What goes between a prompt and an answer."""


class QuestionStep(BenchmarkStep):
    """A benchmark in which each row has a prompt and a right answer."""

    libraries = ("tokenizers", "jinja2")
    task: ClassVar[str]
    """The one whose roles the data has."""

    split: str = VALIDATION
    template: Typed = _SLOT
    """What a row's prompt is put into."""
    separator: Typed | None = None
    """Before an answer. By default a space, unless all prompts or all answers bring their own."""
    shots: NonNegativeInt = 0
    """Solved examples before each prompt: of the train split, or failing that other rows."""
    chat: bool | None = None
    """Whether prompts go through the chat template. By default, as the model was trained."""
    truncate: bool = False
    """Whether a prompt that is too long for the model loses its start, and is not refused."""

    @field_validator("template")
    @classmethod
    def _has_a_slot(cls, template: str) -> str:
        if _SLOT not in template:
            raise ValueError(f"should have {_SLOT} where each row's prompt goes")
        return template

    def right_answer(self, row: Cells) -> str:
        return str(row["response"])

    def shown(self, row: Cells) -> Cells:
        """What the page of mistakes shows of a row."""
        return {"prompt": row["prompt"], "right answer": self.right_answer(row)}

    def judge(self, exam: Exam) -> list[Verdict]:
        raise NotImplementedError

    def scored_split(self) -> str:
        return self.split

    def check(self, setting: Setting, model: Model, data: Dataset) -> Files:
        task = find_task(self.task)
        if data.sources or not task.fits(data):
            roles = ", ".join(f"data.{role}" for role in task.roles)
            raise InputError(
                f"the input `data` is not one table of {' and '.join(task.roles)}",
                hint=f"connect the step that reads the file, with {roles} set",
            )
        require_split(data, self.split)
        check_prompting(model, bool(self.chat))
        for graph in self.graphs_run(setting, {"model": model}):
            traits_of(setting.backend).refuse_unsupported(graph)
        self.check_milestones(model)
        return Files()

    def run(self, context: Context, model: Artifact[Model], data: Artifact[Dataset]) -> None:
        self.score_each(context, model, data=data)

    def score(self, context: Context, model: Artifact[Model], **inputs: Any) -> None:
        data = inputs["data"]
        with TemporaryDirectory(prefix="plait-") as scratch:
            name, unseen = held_out(model.path, data, self.split, Path(scratch), context.note)
            rows = _rows(unseen, self.split)
        backend = open_backend(context.backend)
        context.record(device=backend.device, checkpoint=self.checkpoint, update=model.type.updates)
        prompter, prompts, separator = self.prompted(model, data, rows, context.seed)
        verdicts = self.judge(Exam(context, model, backend, prompter, rows, prompts, separator))
        self._report(context, name, rows, verdicts)

    def prompted(
        self, model: Artifact[Model], data: Artifact[Dataset], rows: Sequence[Cells], seed: int
    ) -> tuple[Prompter, list[str], str]:
        """The `prompter`, `prompts` and `separator` of an `Exam` on these rows."""
        chat = model.type.framing.chat if self.chat is None else self.chat
        prompter = Prompter(model.type, Codec.open(model.path), chat=chat)
        separator, examples = self._separator(rows, chat), self._examples(data, seed)
        prompts = [prompter.text(self._prompt(row, examples, separator, chat)) for row in rows]
        return prompter, prompts, separator

    def allow_cutting(self, exam: Exam, lengths: Sequence[int], most: int | None) -> None:
        """Refuse rows that have more tokens than `most`, unless `truncate` is set."""
        if not (too_long := [row for row, n in enumerate(lengths) if most and n > most]):
            return
        found = f"{len(too_long):,} of {len(lengths):,} rows"
        if not self.truncate:
            raise InputError(
                f"{found} are too long for the model, which takes {most:,} tokens; row "
                f"{too_long[0]} has {lengths[too_long[0]]:,}",
                hint=f"{'use fewer shots, or ' * bool(self.shots)}set truncate=true on this step "
                "to cut the start of their prompts",
            )
        exam.context.note(f"{found} lose the start of their prompts")

    def _examples(self, data: Artifact[Dataset], seed: int) -> list[Cells]:
        """In the order in which they are used. All rows get the same, so they are computed once."""
        if not self.shots:
            return []
        rows = _rows(data, TRAIN if TRAIN in data.type.splits else self.split)
        return [rows[number] for number in np.random.default_rng(seed).permutation(len(rows))]

    def _separator(self, rows: Sequence[Cells], chat: bool) -> str:
        if self.separator is not None:
            return self.separator
        after_prompts = all(self._question(row)[-1:].isspace() for row in rows)
        before_answers = all(self.right_answer(row)[:1].isspace() for row in rows)
        return "" if chat or after_prompts or before_answers else " "

    def _question(self, row: Cells) -> str:
        return self.template.replace(_SLOT, row["prompt"])

    def _prompt(
        self, row: Cells, examples: Sequence[Cells], separator: str, chat: bool
    ) -> str | Conversation:
        others = (other for other in examples if other["prompt"] != row["prompt"])
        shots = [
            (self._question(other), separator + self.right_answer(other))
            for _, other in zip(range(self.shots), others, strict=False)
        ]
        if len(shots) < self.shots:
            raise InputError(f"shots is {self.shots}, but the data has {len(shots)} other prompts")
        if not chat:
            return "\n\n".join([*map("".join, shots), self._question(row)])
        turns = [turn for shot in shots for turn in Conversation.exchange(*shot).turns]
        return Conversation([*turns, {"role": "user", "content": self._question(row)}], {})

    def _report(
        self, context: Context, name: str, rows: Sequence[Cells], verdicts: Sequence[Verdict]
    ) -> None:
        values = {id: np.array([(v.sums[id], 1.0) for v in verdicts]) for id in verdicts[0].sums}
        found = {id: find_metric(id).statistic(sums) for id, sums in values.items()}
        evidence = Evidence(name, values, {id: (id, found[id]) for id in found}, digest_json(rows))
        results = {**found, "count": len(rows), **evidence.intervals()}
        results = {f"{name}/{key}": value for key, value in results.items()}
        context.report(results)
        context.record(**{SCORED_ROWS: len(rows)})
        evidence.save(context.attachment(EVIDENCE_FILE))
        with context.attachment(ANSWERS_FILE).open("w", encoding="utf-8") as file:
            for number, verdict in enumerate(verdicts):
                answer = {"row": number, "right": verdict.mistake is None, **verdict.answer}
                print(json.dumps(answer), file=file)

        wrong = {n: v.mistake for n, v in enumerate(verdicts) if v.mistake is not None}
        worst = sorted(wrong, key=lambda number: -wrong[number])[:_MISTAKES_SHOWN]
        examples = [Example(n, {**self.shown(rows[n]), **verdicts[n].answer}) for n in worst]
        title, names = f"{len(rows):,} {name} examples", [f"{name}/{id}" for id in found]
        page = worst_page(
            title, results, names, f"{len(worst)} of {len(wrong):,} mistakes.", examples
        )
        context.attachment(MISTAKES_PAGE).write_text(page, "utf-8")


def _rows(data: Artifact[Dataset], split: str) -> list[Cells]:
    rows: list[Cells] = list(read_rows(rows_file(data.path, split)))
    for number in (number for number, row in enumerate(rows) if row.get(CONVERSATION)):
        raise InputError(
            f"row {number} of the {split} split has a system prompt, tools or earlier turns",
            hint="a benchmark reads one prompt a row: put them into that",
        )
    return rows
