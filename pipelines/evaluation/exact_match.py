"""The benchmark in which a model writes each answer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PositiveInt

from plait.ops.graph import Graph
from plait.pipelines.context import Setting
from plait.pipelines.evaluation.questions import Exam, QuestionStep, Verdict
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.kv_cache import decoding
from plait.pipelines.inference.sampling import Sampling, TypedStops
from plait.pipelines.models.folder import weights_of
from plait.pipelines.step import step


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is no regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


@step("bench.exact_match")
class ExactMatch(QuestionStep):
    """Generate greedily after each prompt, and compare the answer with the row's response."""

    task = "instruct"

    max_tokens: PositiveInt = 256
    stop: TypedStops | None = None
    """By default a line break, or with a `pattern` a blank line, if no response has one."""
    pattern: Pattern | None = None
    """Finds the answer, as its first group if it has one: in a reply, and in a response."""
    match: Literal["first", "last"] = "first"
    """Which counts, where the pattern is found several times."""
    ignore: Pattern | None = None
    """What to remove from both answers, besides the spaces around them."""
    ignore_case: bool = False
    batch_size: PositiveInt | None = None

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        return [decoding(inputs["model"]).graph]

    def judge(self, exam: Exam) -> list[Verdict]:
        model, context, prompter = exam.model, exam.context, exam.prompter
        settings = Sampling(
            max_tokens=self.max_tokens,
            stop=self._stops(exam),
            own_settings=False,
            chat=bool(prompter.chat),
        )
        prompts = self._fitting(exam)
        parts = model.type, weights_of(model), prompter.codec, exam.backend
        writer = Writer(*parts, settings, context.note, batch_size=self.batch_size, slides=False)
        replies = writer.replies(prompts, progress=context.progress)
        if cut := sum(reply.ran_out for reply in replies):
            context.note(f"{cut:,} of {len(replies):,} replies ran out of tokens before they ended")
        verdicts = []
        for row, reply in zip(exam.rows, replies, strict=True):
            found, response = self._answer_in(reply.text), row["response"]
            wanted = self._answer_in(response) or response
            is_right = found is not None and self._plain(found) == self._plain(wanted)
            answer = {"reply": reply.text, "prediction": found}
            verdicts.append(Verdict({"exact_match": is_right}, answer, None if is_right else 0))
        return verdicts

    def _fitting(self, exam: Exam) -> list[list[int]]:
        """Each prompt's ids. One that is cut leaves room for a reply."""
        prompts, most = exam.prompter.encode(exam.prompts), exam.model.type.context
        if most and self.truncate:
            most = max(most - self.max_tokens, most // 2)
        self.allow_cutting(exam, list(map(len, prompts)), most)
        return [ids[-(most or len(ids)) :] for ids in prompts]

    def _stops(self, exam: Exam) -> tuple[str, ...]:
        """A model that is not asked in turns would go on to make up further questions."""
        if self.stop is not None or exam.prompter.chat:
            return self.stop or ()
        candidates = ["\n\n"] if self.pattern else ["\n", "\n\n"]
        responses = [exam.separator + row["response"].rstrip() for row in exam.rows]
        return tuple(stop for stop in candidates if not any(stop in text for text in responses))

    def _answer_in(self, text: str) -> str | None:
        if self.pattern is None:
            return text
        if not (found := list(re.finditer(self.pattern, text))):
            return None
        chosen = found[0 if self.match == "first" else -1]
        return next((group for group in chosen.groups() if group is not None), chosen[0])

    def _plain(self, answer: str) -> str:
        answer = re.sub(self.ignore, "", answer) if self.ignore else answer
        return answer.strip().casefold() if self.ignore_case else answer.strip()
