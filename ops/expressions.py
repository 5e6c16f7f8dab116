"""`$name` in a model's YAML: a setting, or arithmetic on settings such as `4 * $width`.

These are worked out when the graph is built, not by Hydra. So a template means the same wherever
it is mounted in a manifest, and can use sizes that only a run can tell.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from plait.errors import InputError, suggest

MAX_LENGTH = 500
_SETTING = re.compile(r"\$([A-Za-z_]\w*)")

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_NAMES: dict[str, Any] = {"null": None, "true": True, "false": False}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": math.sqrt,
    "log": math.log,
    "int": int,
    "min": min,
    "max": max,
}


def mentioned(data: object) -> set[str]:
    """The settings that `data` refers to, at any depth."""
    if isinstance(data, str):
        return set(_SETTING.findall(data))
    parts = data.values() if isinstance(data, Mapping) else data
    if isinstance(data, Mapping | list | tuple):
        return set().union(*map(mentioned, parts))  # type: ignore[call-overload]
    return set()


def resolve(data: Any, settings: Mapping[str, Any], _open: tuple[str, ...] = ()) -> Any:
    """`data` with every expression worked out. A setting may refer to other settings."""
    if isinstance(data, Mapping):
        return {key: resolve(value, settings, _open) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [resolve(value, settings, _open) for value in data]
    if not (isinstance(data, str) and _SETTING.search(data)):
        return data
    if len(data) > MAX_LENGTH:
        raise InputError(f"an expression is longer than the limit of {MAX_LENGTH} characters")

    def look_up(name: str) -> Any:
        if name in _open:
            raise InputError(f"settings refer to each other: {' -> '.join((*_open, name))}")
        if name not in settings:
            raise InputError(f"unknown setting ${name}", hint=suggest(name, settings))
        return resolve(settings[name], settings, (*_open, name))

    try:
        return _evaluate(_parsed(data), look_up)
    except InputError:
        raise
    except (SyntaxError, ArithmeticError, TypeError, ValueError, LookupError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise InputError(f"cannot work out {data!r}: {cause}") from None


@lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(_SETTING.sub(r"setting_\1", text.strip()), mode="eval").body


def _evaluate(node: ast.expr, look_up: Callable[[str], Any]) -> Any:
    def value(part: ast.expr) -> Any:
        return _evaluate(part, look_up)

    match node:
        case ast.Constant():
            return node.value
        case ast.Name(id=name) if name.startswith("setting_"):
            return look_up(name.removeprefix("setting_"))
        case ast.Name(id=name) if name in _NAMES:
            return _NAMES[name]
        case ast.Attribute():
            return value(node.value)[node.attr]
        case ast.Subscript():
            return value(node.value)[value(node.slice)]
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.operand))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            sides = value(node.left), value(node.right)
            if any(isinstance(side, str | list) for side in sides):
                raise TypeError(f"arithmetic needs numbers, got {sides[0]!r} and {sides[1]!r}")
            return _OPERATORS[type(node.op)](*sides)
        case ast.Compare(ops=[relation], comparators=[right]) if type(relation) in _OPERATORS:
            return _OPERATORS[type(relation)](value(node.left), value(right))
        case ast.BoolOp():
            for part in node.values[:-1]:
                if bool(result := value(part)) == isinstance(node.op, ast.Or):
                    return result
            return value(node.values[-1])
        case ast.IfExp():
            return value(node.body if value(node.test) else node.orelse)
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(value, node.args))
    raise SyntaxError(f"{ast.unparse(node).replace('setting_', '$')} is not allowed")
