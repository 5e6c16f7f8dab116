"""The benchmarks in which a model is shown the answers, and says how likely each is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from plait.ops.graph import Graph
from plait.ops.types import Precision
from plait.pipelines.context import Setting
from plait.pipelines.data.task import Cells
from plait.pipelines.evaluation.questions import Exam, QuestionStep, Verdict
from plait.pipelines.inference.likelihood import Likelihood, Scored, Scoring
from plait.pipelines.models.folder import weights_of
from plait.pipelines.step import step


class LikelihoodStep(QuestionStep):
    """A benchmark that scores given answers, and generates nothing."""

    precision: Precision = "fp32"

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        return Scoring.of(inputs["model"], self.precision).graphs

    def likelihoods(self, exam: Exam, answers: Sequence[Sequence[str]]) -> list[list[Scored]]:
        """Of each row's answers, after its prompt."""
        model, rows = exam.model, zip(exam.prompts, answers, strict=True)
        pairs = exam.prompter.pairs([(p, exam.separator + a) for p, own in rows for a in own])
        lengths = (len(pair.inputs) for pair in pairs)
        longest = [max(islice(lengths, len(own))) for own in answers]
        self.allow_cutting(exam, longest, model.type.context)
        engine = Likelihood(model.type, weights_of(model), exam.backend, self.precision)
        if obstacle := engine.plan.obstacle:
            exam.context.note(f"each answer takes a pass of its own, as {obstacle}")
        scores = iter(engine([p.cut_to(model.type.context) for p in pairs], exam.context.progress))
        return [list(islice(scores, len(own))) for own in answers]


@step("bench.multiple_choice")
class MultipleChoice(LikelihoodStep):
    """Take the likeliest of each row's choices, and for `accuracy_norm` that per character."""

    task = "multiple_choice"

    def right_answer(self, row: Cells) -> str:
        return str(row["choices"][row["label"]])

    def shown(self, row: Cells) -> Cells:
        choices = [f"{number}. {choice}" for number, choice in enumerate(row["choices"])]
        return {"prompt": row["prompt"], "choices": choices, "label": row["label"]}

    def judge(self, exam: Exam) -> list[Verdict]:
        verdicts = []
        scores = self.likelihoods(exam, [row["choices"] for row in exam.rows])
        for row, own in zip(exam.rows, scores, strict=True):
            log_p, label = np.array([score.log_likelihood for score in own]), row["label"]
            chosen = int(log_p.argmax())
            by_character = int((log_p / [len(choice) for choice in row["choices"]]).argmax())
            sums = {"accuracy": chosen == label, "accuracy_norm": by_character == label}
            answer = {
                "prediction": chosen,
                "prediction_norm": by_character,
                "log_likelihoods": log_p.round(4).tolist(),
            }
            mistake = None if chosen == label else log_p[chosen] - log_p[label]
            verdicts.append(Verdict(sums, answer, mistake))
        return verdicts


@step("bench.cloze")
class Cloze(LikelihoodStep):
    """Tell whether greedy generation would begin with each row's response, as LAMBADA does.

    Its `perplexity` is that of a whole response, so it compares across tokenizers.
    """

    task = "instruct"

    def judge(self, exam: Exam) -> list[Verdict]:
        return [
            Verdict(
                {"accuracy": is_greedy, "perplexity": -log_p},
                {"log_likelihood": round(log_p, 4)},
                None if is_greedy else -log_p,
            )
            for [(log_p, is_greedy)] in self.likelihoods(exam, [[r["response"]] for r in exam.rows])
        ]
