"""The user's modules that go with a logged model: those that its graph and its task need."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plait.credential_signs import may_be_word
from plait.credentials import known_in, redact, scrub
from plait.errors import InputError
from plait.ops.graph import calls
from plait.ops.registry import Op, user_ops
from plait.pipelines.data.task import find_task
from plait.pipelines.models.model import Model
from plait.pipelines.planning.code.modules import SourceFile, UserCode, read_sources
from plait.pipelines.planning.plan import Plan
from plait.pipelines.training.settings import Training

_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%s")
_KEY_LIKE = re.compile(r"[\w+/=.~-]{8,}")


@dataclass(frozen=True)
class ModelCode:
    """What it takes to declare a model's own ops and task."""

    imports: tuple[str, ...]
    files: dict[str, bytes]
    """By their paths from the folder that they are imported from."""


def check_model_code(plan: Plan) -> None:
    """Refuse now what would be refused after the training."""
    settings, chosen = plan.manifest.tracking, plan.model
    if not (settings.log_model and chosen and isinstance(model := plan.types[chosen.step], Model)):
        return
    trained = any(isinstance(plan.steps[name].step, Training) for name in chosen.lineage)
    if trained or settings.register_as:
        model_code(plan, model)


def model_code(plan: Plan, model: Model) -> ModelCode:
    """As the launch read it. A module that holds a credential is refused."""
    launched = plan.code
    modules = {name for op in _ops_of(model) for name in _declaring(op, launched)}
    modules.add(type(find_task(model.task)).__module__)
    modules.update(model.module.targets if model.module else ())
    imports = sorted(name for name in modules - {"__main__"} if not name.startswith("plait."))
    code = UserCode(sources={**read_sources(imports), **launched.sources})
    needed = [source for name in imports for source in code.reached_from(name)]
    files = {}
    for name, source in code.sources.items():
        if source in needed:
            _refuse_credentials(source)
            ending = "/__init__.py" if source.path.name == "__init__.py" else ".py"
            files[name.replace(".", "/") + ending] = source.text
    return ModelCode(tuple(imports), files)


def _ops_of(model: Model) -> list[Op[..., Any]]:
    """The user's that it calls, and those that it only names, as when an edit has replaced one."""
    if not (declared := user_ops()):
        return []
    used = set(_strings(model.model_dump(mode="json", include={"spec", "edits"})))
    for training in (False, True):
        used.update(call.op for call in calls(model.graph(training=training).body, in_loops=True))
    return [op for op in declared if used.intersection((op.id, *op.aliases))]


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _strings(value)


def _declaring(op: Op[..., Any], code: UserCode) -> list[str]:
    """The modules to import for an op. One that a script or a notebook declares has none."""
    home = op.function.__module__
    if home not in code.sources or _holds(home, op):
        return [] if home == "__main__" else [home]
    # Another module has made an op of this one's function.
    importers = [name for name in code.sources if code.sources[home] in code.reached_from(name)]
    return [name for name in importers if _holds(name, op)][:1] or importers


def _holds(module: str, op: Op[..., Any]) -> bool:
    return any(value is op for value in getattr(sys.modules.get(module), "__dict__", {}).values())


def _refuse_credentials(source: SourceFile) -> None:
    text = source.text.decode(errors="replace")
    lines = [_PLACEHOLDER.sub("", line) for line in text.splitlines()]
    found = [number for number, line in enumerate(lines, 1) if redact(line) != line]
    found += _assigned_credentials(source.text)
    # One may also span lines, or stand between braces.
    for secret in (known.value for known in known_in(text)):
        if secret in text and redact(secret) != secret:
            found.append(text.count("\n", 0, text.index(secret)) + 1)
    if found:
        raise InputError(
            f"{source.path}:{min(found)} holds a credential, and the model needs that module, "
            "so it would be logged to MLflow with the model",
            place="imports",
            hint="read the credential from the environment, or set tracking.log_model=false",
        )


def _assigned_credentials(text: bytes) -> Iterator[int]:
    """The lines that give a literal to a name such as `API_KEY`."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case (
                ast.Assign(targets=[ast.Name(name)], value=ast.Constant(str(value)))
                | ast.AnnAssign(target=ast.Name(name), value=ast.Constant(str(value)))
                | ast.keyword(arg=str(name), value=ast.Constant(str(value)))
            ) if _KEY_LIKE.fullmatch(value) and not may_be_word(name, value):
                if scrub(value, name) != value:
                    yield node.lineno
