"""A digest of the code of a user's step, in which comments, layout and file names do not count."""

from __future__ import annotations

import dis
import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from plait.pipelines.artifacts import digest_json
from plait.pipelines.planning.code.modules import UserCode, read_sources, syntax_digest


def code_digest(step: type, code: UserCode) -> str | None:
    """None for a built-in step, which has its `version` instead."""
    if step.__module__.startswith("plait."):
        return None
    if step.__module__ in code.sources:
        return digest_json(sorted(f.digest for f in code.reached_from(step.__module__)))
    if _is_typed_in(step):
        return digest_json(_Definitions().form(step))
    return _installed(step.__module__)


@cache
def _installed(module: str) -> str:
    return syntax_digest(Path(str(sys.modules[module].__file__)).read_bytes())


def _is_typed_in(definition: type | FunctionType) -> bool:
    """In a notebook or the main script, from where it goes to workers with the values it uses."""
    module = definition.__module__
    return module == "__main__" or not getattr(sys.modules.get(module), "__file__", None)


class _Definitions:
    """Puts classes and functions that were typed in, and all that they use, as plain values."""

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def form(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case tuple() | list():
                return [self.form(part) for part in value]
            case set() | frozenset():
                return sorted(digest_json(self.form(part)) for part in value)
            case Mapping():
                return [self.form(pair) for pair in value.items()]
            case staticmethod() | classmethod():
                return self.form(value.__func__)
            case property():
                return self.form(value.fget)
            case CodeType():
                return [value.co_code.hex(), value.co_names, self.form(value.co_consts)]
            case ModuleType():
                return self._imported(value.__name__, "")
            case type() | FunctionType():
                return self._definition(value)
        try:
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
        except (pickle.PicklingError, TypeError, AttributeError):  # Such as a lock or a socket.
            return type(value).__qualname__

    def _definition(self, definition: type | FunctionType) -> Any:
        if not _is_typed_in(definition) or definition.__module__ == "builtins":
            return self._imported(definition.__module__, definition.__qualname__)
        if definition in self._seen:
            return definition.__qualname__
        self._seen.add(definition)
        if isinstance(definition, type):
            # Python and pydantic keep their own records of a class under such names.
            members = {
                name: member
                for name, member in vars(definition).items()
                if inspect.isfunction(member) or not name.startswith(("__", "_abc", "model_"))
            }
            return self.form([definition.__bases__, members])
        names = dict.fromkeys(_globals_in(definition.__code__))
        used = {
            name: definition.__globals__[name] for name in names if name in definition.__globals__
        }
        enclosed = [cell.cell_contents for cell in definition.__closure__ or ()]
        defaults = definition.__defaults__, definition.__kwdefaults__
        return self.form([definition.__code__, used, enclosed, defaults])

    def _imported(self, module: str, name: str) -> list[str]:
        return [module, name, *(file.digest for file in read_sources([module]).values())]


def _globals_in(code: CodeType) -> Iterator[str]:
    """Not `co_names`, in which the attribute of `x.scale` would pass for a global `scale`."""
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)
