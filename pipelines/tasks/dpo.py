"""Preference pairs, for model.dpo."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait.ops.types import IGNORED
from plait.pipelines.data.conversations import CONVERSATION, Conversation
from plait.pipelines.data.preferences import SIDES
from plait.pipelines.data.task import Cells, Encoded, Encoder, PerToken, Task, task
from plait.pipelines.data.types import TARGETS, TOKENS, Dataset
from plait.pipelines.models.preference import PAIR_TARGETS, PAIR_TOKENS


@task("dpo")
class Dpo(Task):
    """A prompt has a better and a worse reply. Both are encoded, side by side."""

    given = {"prompt": Task.TEXT}
    answers = {"chosen": Task.TEXT, "rejected": Task.TEXT}
    chat = None
    columns = {PAIR_TOKENS: PerToken(shape=(2,)), PAIR_TARGETS: PerToken(IGNORED, shape=(2,))}

    def holds_conversations(self, data: Dataset) -> bool:
        return CONVERSATION in data.columns

    def encode(self, rows: Sequence[Cells], encoder: Encoder) -> Sequence[Encoded]:
        sides = encoder.targets([_conversation(row, role) for row in rows for role in SIDES])
        return [_side_by_side(*pair) for pair in zip(sides[::2], sides[1::2], strict=True)]


def _conversation(row: Cells, role: str) -> Conversation:
    whole = row.get(SIDES[role])
    return Conversation.loads(whole) if whole else Conversation.exchange(row["prompt"], row[role])


def _side_by_side(chosen: Encoded, rejected: Encoded) -> Encoded:
    if chosen is None or rejected is None:
        return None
    length = max(len(chosen[TOKENS]), len(rejected[TOKENS]))
    tokens, targets = np.zeros((length, 2), np.int64), np.full((length, 2), IGNORED)
    for number, side in enumerate((chosen, rejected)):
        tokens[: len(side[TOKENS]), number] = side[TOKENS]
        targets[: len(side[TOKENS]), number] = side[TARGETS]
    return {PAIR_TOKENS: tokens, PAIR_TARGETS: targets}
