"""Reads the Alpaca, ShareGPT and OpenAI formats into one kind of conversation.

That kind is the one that transformers' chat templates take. Whatever a format gives a meaning is
read or refused here; `coverage.py` then sees that the template writes it.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from plait.errors import InputError, located
from plait.pipelines.data.readers.rows import BESIDE, MEDIA, Row

Turn = dict[str, Any]

CONVERSATION = "whole conversation"
"""The column that holds all of an Alpaca row, where that is more than a prompt and a response."""
REASONING = ("reasoning_content", "thinking", "reasoning")
AS_TEXT = "as_text"
"""ShareGPT's own text of a call, or of the tools, for a template that has no form for them."""

_CALL = "call"
_ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_CHECKED = ("tools", "documents", AS_TEXT)
_WEIGHTS = ("weight", "loss", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


class Conversation(NamedTuple):
    """Turns, and the variables that a template gets beside them, such as `tools`."""

    turns: list[Turn]
    variables: dict[str, Any]

    @staticmethod
    def exchange(prompt: str, response: str) -> Conversation:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return Conversation(turns, {})

    @staticmethod
    def loads(text: str) -> Conversation:
        turns = json.loads(text)
        return Conversation(turns, turns[0].pop("variables", {}))

    def dumps(self) -> str:
        """A JSON list of the turns, the first of which carries any variables."""
        first = {**self.turns[0], "variables": self.variables} if self.variables else self.turns[0]
        return json.dumps([first, *self.turns[1:]], ensure_ascii=False, default=str)


def is_scored(turn: Turn) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def gathered(row: Row) -> Row:
    """The row with the cells that were picked beside its prompt or messages made part of those."""
    if not any(name.startswith(BESIDE) for name in row.cells):
        return row
    cells = {name: cell for name, cell in row.cells.items() if not name.startswith(BESIDE)}
    beside = _cells_beside(row)
    with located(row.place):
        if "messages" in cells:
            cells["messages"] = _conversation(_turns(cells["messages"], "messages"), beside)
        else:
            cells |= _alpaca(cells["prompt"], cells["response"], beside)
    return row._replace(cells=cells)


def question(row: Row) -> str | Conversation:
    """What a row asks, to be answered anew. A last turn that is the assistant's is left out."""
    beside = _cells_beside(row)
    with located(row.place):
        if "messages" in row.cells:
            turns = _turns(row.cells["messages"], "messages")
            asked = turns[:-1] if turns[-1]["role"] == "assistant" else turns
            if not asked:
                raise InputError("the conversation has only a reply, and nothing to answer")
            whole = _conversation([*asked, {"role": "assistant", "content": ""}], beside)
        elif (cells := _alpaca(row.cells["prompt"], "", beside))[CONVERSATION]:
            whole = Conversation.loads(cells[CONVERSATION])
        else:
            return cells["prompt"]
    return Conversation(whole.turns[:-1], whole.variables)


def _cells_beside(row: Row) -> dict[str, Any]:
    return {
        name.removeprefix(BESIDE): cell
        for name, cell in row.cells.items()
        if name.startswith(BESIDE) and not _is_blank(cell)
    }


def stored_conversation(row: Row, name: str) -> str:
    """A cell that holds a conversation in any of the formats, as a data set stores it."""
    if isinstance(cell := row.cells[name], Conversation):
        return cell.dumps()
    with located(row.place):
        return _conversation(_turns(cell, name), {}).dumps()


def _alpaca(instruction: Any, output: Any, beside: Mapping[str, Any]) -> dict[str, str]:
    given = [_text(beside[name], name) for name in ("input", "context") if name in beside]
    prompt = "\n".join(filter(None, [_text(instruction, "prompt"), *given]))
    history = _parsed(beside.get("history", []), "history")
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise _wrong("history", history, "a list of [instruction, response] pairs")
    pairs = [[_text(text, "history") for text in pair] for pair in history]
    pairs.append([prompt, _text(output, "response")])
    whole = _conversation([t for pair in pairs for t in Conversation.exchange(*pair).turns], beside)
    more = len(whole.turns) > 2 or whole.variables
    return {"prompt": prompt, CONVERSATION: whole.dumps() if more else ""}


def _conversation(turns: list[Turn], beside: Mapping[str, Any]) -> Conversation:
    _refuse_media(beside)
    if str(beside.get("kto_tag")).lower() in ("false", "0"):
        raise InputError("kto_tag marks this reply as one to avoid", hint="remove such rows")
    if "chosen" in beside and turns[-1]["role"] != "assistant":
        raise InputError(
            "the last reply is in the column 'chosen', as in preference data",
            hint="to train on it, make it the last turn, or use experiment=dpo",
        )
    for name in ("system", "system_prompt"):
        if name in beside:
            turns = _with_system(turns, _content(beside[name], name)[0], name)
    if not any(map(is_scored, turns)):
        raise InputError(
            "the conversation has no turn to score: one whose role is 'assistant', and whose "
            "weight is not 0",
            hint="remove the row",
        )
    variables = _parsed(beside.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise _wrong("chat_template_kwargs", variables, "an object")
    beside = {**variables, **beside}
    variables = {k: v for k, v in variables.items() if v is not None and k not in _CHECKED}
    variables |= _tools(beside)
    if documents := _objects(beside.get("documents"), "documents"):
        variables["documents"] = documents
    if "parallel_tool_calls" in beside:
        variables["parallel_tool_calls"] = str(beside["parallel_tool_calls"]).lower() == "true"
    return Conversation(turns, variables)


def _with_system(turns: list[Turn], system: str, name: str) -> list[Turn]:
    if turns[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *turns]
    if turns[0]["content"].strip() != system.strip():
        raise InputError(
            f"the column {name!r} and the first turn give different system prompts",
            hint="keep one of them",
        )
    return turns


def _tools(beside: Mapping[str, Any]) -> dict[str, Any]:
    tools = []
    for name in ("tools", "functions"):
        for tool in _objects(beside.get(name, []), name):
            wrapped = tool if "function" in tool else {"type": "function", "function": tool}
            _function(wrapped["function"], name)
            tools.append(wrapped)
    if not tools:
        return {}
    if isinstance(beside.get("tools"), str) and "functions" not in beside:
        return {"tools": tools, AS_TEXT: beside["tools"]}
    return {"tools": tools}


def _turns(cell: Any, name: str) -> list[Turn]:
    turns = _parsed(cell, name)
    if not (isinstance(turns, list) and turns and all(isinstance(t, dict) for t in turns)):
        raise _wrong(name, cell, 'a list of {"role": ..., "content": ...}')
    return _in_call_order([_turn(turn, f"turn {number}") for number, turn in enumerate(turns, 1)])


def _in_call_order(turns: list[Turn]) -> list[Turn]:
    """Most templates write no ids, so that only its place ties a tool's result to its call."""
    ordered: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        ids = [call.get("id") for turn in ordered[-1:] for call in turn.get("tool_calls", ())]
        if are_results and all(turn.get("tool_call_id") in ids for turn in run):
            run.sort(key=lambda turn: ids.index(turn.get("tool_call_id")))
        ordered += run
    return ordered


def _turn(given: Mapping[str, Any], name: str) -> Turn:
    """Keys that no format defines stay, since a template may read them."""
    rest = {k: v for k, v in given.items() if v is not None and k not in ("variables", AS_TEXT)}
    _refuse_media(rest)
    speaker = rest.pop("from" if "from" in rest else "role", None)
    content = rest.pop("value" if "value" in rest else "content", None)
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise InputError(
            f"{name} has the role {reprlib.repr(speaker)}, which no format defines",
            hint="use system, user (human), assistant (gpt), function_call or tool (observation)",
        )
    turn: Turn = {"role": "assistant" if role == _CALL else role}
    calls = [
        *_objects(rest.pop("tool_calls", []), name),
        *_objects(rest.pop("function_call", []), name),
    ]
    refusal = _text(rest.pop("refusal", ""), f"the refusal of {name}")
    thoughts = [_text(rest.pop(key, ""), f"the {key} of {name}") for key in REASONING]
    if role == _CALL:
        turn[AS_TEXT] = content if isinstance(content, str) else _as_json(content)
        content, spoken = _sharegpt_calls(turn[AS_TEXT], name)
        calls += spoken
    elif role == "tool" and _is_data(content):
        content = _as_json(content)
    elif content is None and (calls or refusal or any(thoughts)):
        content = ""
    text, thought = _content(content, f"the content of {name}")
    turn["content"] = text + refusal
    if reasoning := "\n".join(dict.fromkeys(filter(None, [*thoughts, thought]))):
        turn[REASONING[0]] = reasoning
    if calls:
        turn["tool_calls"] = [_call(call, f"a call in {name}") for call in calls]
    if (calls or reasoning) and turn["role"] != "assistant":
        raise InputError(f"{name} has calls or reasoning, which only the assistant's turns may")
    weights = {key: rest.pop(key) for key in _WEIGHTS if key in rest}
    for key, weight in weights.items():
        if weight not in ((0, 1) if turn["role"] == "assistant" else (0,)):
            raise _wrong(f"the {key} of {name}", weight, "0, or 1 in a turn of the assistant's")
    if turn["role"] == "assistant" and not all(weights.values()):
        turn["weight"] = 0
    return {**turn, **{key: value for key, value in rest.items() if key not in turn}}


def _content(content: Any, name: str) -> tuple[str, str]:
    """The text and the reasoning in a string, or in a list of parts."""
    if not isinstance(content, list):
        return _text(content, name), ""
    text, thought = "", ""
    for part in content:
        if not isinstance(part, dict):
            text += _text(part, name)
            continue
        kind = part.get("type")
        said = part.get("text") if part.get(str(kind)) is None else part[str(kind)]
        if kind in _TEXT_PARTS:
            text += _text(said, name)
        elif kind in REASONING:
            thought += _text(said, name)
        else:
            raise InputError(
                f"{name} has a part of type {reprlib.repr(kind)}, and only text can be tokenized",
                hint="remove the rows that have such parts",
            )
    return text, thought


def _is_data(result: Any) -> bool:
    """Whether a tool's result is a JSON value, rather than text or parts of text."""
    if isinstance(result, list):
        return not (result and all(isinstance(part, dict) and "type" in part for part in result))
    return isinstance(result, dict | float | bool)


def _sharegpt_calls(text: str, name: str) -> tuple[str, list[dict[str, Any]]]:
    """The value of a `function_call` turn: perhaps a thought, and then calls as JSON."""
    thought = found[0] if (found := _THOUGHT.match(text)) else ""
    calls = text[len(thought) :].strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    return thought, _objects(calls, f"the call in {name}")


def _call(call: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Arguments that came as JSON text stay so, since some templates write them as they are."""
    call = {key: value for key, value in call.items() if value is not None}
    function = _function(call.get("function", call), name)
    arguments = function.get("arguments") or function.get("parameters") or {}
    if not isinstance(_parsed(arguments, f"the arguments of {name}"), dict):
        raise _wrong(f"the arguments of {name}", arguments, "a JSON object")
    identity = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**identity, "type": "function", "function": function}


def _function(function: Any, name: str) -> Mapping[str, Any]:
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise _wrong(name, function, 'a function with a "name"')
    return function


def _objects(cell: Any, name: str) -> list[dict[str, Any]]:
    """One object or a list of them, any of which may be written as JSON text."""
    parsed = [] if _is_blank(cell) else _parsed(cell, name)
    objects = [_parsed(item, name) for item in (parsed if isinstance(parsed, list) else [parsed])]
    if not all(isinstance(item, dict) for item in objects):
        raise _wrong(name, cell, "a list of JSON objects")
    return objects


def _refuse_media(fields: Mapping[str, Any]) -> None:
    for name in MEDIA:
        if not _is_blank(fields.get(name)):
            raise InputError(
                f"the conversation has {name}, and only text can be tokenized",
                hint="remove the rows that have them",
            )


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell or (isinstance(cell, list | dict) and not cell)  # NaN.


def _parsed(cell: Any, name: str) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise _wrong(name, cell, "JSON") from error


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _text(cell: Any, name: str) -> str:
    if not isinstance(cell, str) and type(cell) is not int:
        raise _wrong(name, cell, "text")
    return str(cell)


def _wrong(name: str, cell: Any, expected: str) -> InputError:
    found = "is empty" if _is_blank(cell) else f"holds {reprlib.repr(cell)}"
    return InputError(f"{name} {found}; it should be {expected}")
