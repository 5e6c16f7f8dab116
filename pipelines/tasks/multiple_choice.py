"""Questions with a list of answers, for bench.multiple_choice."""

from __future__ import annotations

from collections.abc import Sequence

from plait.errors import InputError
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.data.task import Cells, Encoded, Encoder, Task, task
from plait.pipelines.tasks.language import Language


@task("multiple_choice")
class MultipleChoice(Language):
    """One of a row's choices is right. A model that is trained on the rows learns to write it."""

    given = {"prompt": Task.TEXT}
    answers = {"choices": Task.TEXTS, "label": Task.INDEX}
    chat = None

    def check(self, row: Cells) -> None:
        choices, label = row["choices"], row["label"]
        if len(choices) < 2 or not all(map(str.strip, choices)):
            raise InputError(
                "a row needs two or more choices, and none may be empty",
                hint="if their number varies, give them as a list in one column",
            )
        if not 0 <= label < len(choices):
            raise InputError(
                f"the label is {label}, but the choices are numbered 0 to {len(choices) - 1}",
                hint="number the right choice from 0",
            )

    def encode(self, rows: Sequence[Cells], encoder: Encoder) -> Sequence[Encoded]:
        exchanges = (Conversation.exchange(r["prompt"], r["choices"][r["label"]]) for r in rows)
        return encoder.targets(list(exchanges))
