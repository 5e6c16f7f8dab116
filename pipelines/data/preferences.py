"""Reads a preference pair, in its plain or conversational form, with or without a prompt column."""

from __future__ import annotations

import json
import re
from itertools import takewhile
from typing import Any

from plait.errors import InputError, located
from plait.pipelines.data.conversations import CONVERSATION, Conversation, gathered
from plait.pipelines.data.readers.cells import wrong_cell
from plait.pipelines.data.readers.lists import Several, items_of
from plait.pipelines.data.readers.rows import BESIDE, Row

SIDES = {"chosen": CONVERSATION, "rejected": "rejected conversation"}
"""Each reply's role, and the column that has its conversation, if a row is more than texts."""

_WRITTEN_TURNS = re.compile(r'\s*\[?\s*\{.*"(role|from)"\s*:', re.DOTALL)


def preference(row: Row) -> Row:
    """The row as the texts `prompt`, `chosen` and `rejected`, and perhaps the two conversations."""
    beside = {name: cell for name, cell in row.cells.items() if name.startswith(BESIDE)}
    roles = {n: _text_or_turns(row, n) for n in ("prompt", *SIDES) if n in row.cells}
    kept = {name: cell for name, cell in row.cells.items() if name not in {*beside, *roles}}
    are_texts = all(isinstance(cell, str) for cell in roles.values())
    if are_texts and "prompt" not in roles:
        roles = _with_shared_start(row, roles["chosen"], roles["rejected"])
    if are_texts and not beside:
        return row._replace(cells=roles | kept)
    read = _of_texts if are_texts else _of_turns
    pair = [read(row._replace(cells=beside), roles.get("prompt"), roles[side]) for side in SIDES]
    with located(row.place):
        return row._replace(cells=_as_cells(*pair) | kept)


def _text_or_turns(row: Row, name: str) -> Any:
    cell = row.cells[name]
    if isinstance(cell, str) and _WRITTEN_TURNS.match(cell):
        try:
            cell = json.loads(cell)  # As a CSV file holds turns.
        except (ValueError, RecursionError):
            return cell
    if isinstance(cell, str) or type(cell) is int:
        return str(cell)
    if isinstance(cell, Several) and (parts := items_of(cell, "texts")):
        return "\n".join(filter(None, parts))
    turns = [cell] if isinstance(cell, dict) else cell
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise wrong_cell(row, name, 'text, or a list of {"role": ..., "content": ...}')
    return turns


def _with_shared_start(row: Row, chosen: str, rejected: str) -> dict[str, Any]:
    """The prompt is the whole words that both texts begin with."""
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))
    words = re.match(r"(.*\S)\s", "".join(first for first, _ in alike), re.DOTALL)
    if not words:
        raise InputError(
            "there is no column 'prompt', and chosen and rejected do not begin alike",
            place=row.place,
            hint="name the column of the prompts as data.prompt",
        )
    cut = len(words[1])
    return {"prompt": words[1], "chosen": chosen[cut:], "rejected": rejected[cut:]}


def _of_texts(beside: Row, prompt: Any, reply: Any) -> Conversation:
    cells = gathered(beside._replace(cells={**beside.cells, "prompt": prompt, "response": reply}))
    whole, prompt = cells.cells[CONVERSATION], cells.cells["prompt"]
    return Conversation.loads(whole) if whole else Conversation.exchange(prompt, reply)


def _of_turns(beside: Row, prompt: Any, reply: Any) -> Conversation:
    """Some files repeat the prompt at the start of each reply's turns."""

    def conversation(turns: list[Any]) -> Conversation:
        cells = {f"{BESIDE}system": None, **beside.cells, "messages": turns}
        found: Conversation = gathered(beside._replace(cells=cells)).cells["messages"]
        return found

    reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    alone = conversation(reply)
    if not any(turn["role"] == "user" for turn in alone.turns):
        return conversation([*asked, *reply])
    said = [turn["content"] for turn in alone.turns]
    for turn in conversation([*asked, {"role": "assistant", "content": ""}]).turns[:-1]:
        if not any(turn["content"].strip() in text for text in said):
            raise InputError(
                "a reply is a whole conversation, but the prompt is not in it",
                place=beside.place,
                hint="give the prompt's turns in one place",
            )
    return alone


def _as_cells(chosen: Conversation, rejected: Conversation) -> dict[str, str]:
    """The turns that both have are the prompt, in which no reply is scored."""
    pairs = zip(chosen.turns[:-1], rejected.turns[:-1], strict=False)
    usual = min(len(chosen.turns), len(rejected.turns)) - 1
    shared = next((number for number, (a, b) in enumerate(pairs) if a != b), usual)
    if not shared or any(side.turns[shared]["role"] != "assistant" for side in (chosen, rejected)):
        raise InputError(
            "chosen and rejected are not two replies to the same prompt",
            hint="they must have the same turns up to one of the assistant's; if the prompt is in "
            "a column of its own, name it as data.prompt",
        )
    prompt = [t | {"weight": 0} if t["role"] == "assistant" else t for t in chosen.turns[:shared]]
    cells = {"prompt": str(prompt[-1]["content"])}
    for (role, column), side in zip(SIDES.items(), (chosen, rejected), strict=True):
        cells[role] = "\n".join(turn["content"] for turn in side.turns[shared:])
        cells[column] = side._replace(turns=[*prompt, *side.turns[shared:]]).dumps()
    return cells
