"""The files outside the store that a plan reads, which other machines may not have."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from plait.errors import located
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.step import Step
from plait.pipelines.store.home import made_by_plait

# The keys of a user's step are told apart by their last word, as in `stop_words_file`.
_PATH_KEY = re.compile(
    r"(.*_)?(path|file|filename|folder|dir|directory|root|glob|source|input|data|dataset|corpus"
    r"|validation|resume|checkpoint)s?",
    re.I,
)
_TEXT_KEY = re.compile(
    r"(.*_)?(prompt|text|message|content|question|query|queries|instruction|caption|title|note"
    r"|comment|description|prefix|suffix|separator|regex)s?",
    re.I,
)
_WRITTEN_KEY = re.compile(r"(out|output|save|dest|destination|cache|scratch|tmp|temp)(_.*)?", re.I)
_LOOKS_LIKE_PATH = re.compile(r".*(\w/|[./]\w).*")
_LONGEST_PATH = 4096


def files_read(plan: Plan) -> dict[Path, str]:
    """Each file as the manifest spells it, with the place that names it."""
    found = dict.fromkeys(imported_files(plan), "imports")
    for planned in plan.steps.values():
        found |= dict.fromkeys(step_files(planned), planned.place)
    return found


def imported_files(plan: Plan) -> Iterator[Path]:
    here = Path.cwd().resolve()
    for file in sorted(source.path for source in plan.code.sources.values()):
        yield file.relative_to(here) if file.is_relative_to(here) else file


def step_files(planned: PlannedStep) -> Iterator[Path]:
    """What the step says that it reads, or else what the fields of a user's step name.

    Each file comes once, and always in the same order.
    """
    step = planned.step
    with located(planned.place):
        files = [file for path in step.reads() for file in files_at(str(path))]
    if _is_built_in(type(step).reads) and not _is_built_in(type(step)):
        files += files_named(_own_fields(step))
    return iter(dict.fromkeys([*files, *files_named(step.passed_on())]))


def files_named(fields: Mapping[str, Any]) -> Iterator[Path]:
    """Those that config for the user's code seems to name."""
    for key, value in _texts(fields, ""):
        yield from files_at(str(value)) if _names_files(key, value) else ()


def destinations(plan: Plan) -> dict[Path, str]:
    """Where steps write outside the store, with the place that names each."""
    return {
        Path(path).expanduser(): planned.place
        for planned in plan.steps.values()
        for field in planned.step.destinations
        if (path := getattr(planned.step, field))
    }


def files_at(text: str) -> Iterator[Path]:
    """The files that a path or a glob names; none if it is neither.

    Hidden files count only where they are named, and so do Plait's own folders.
    """
    path = os.path.expanduser(text)
    if os.path.exists(path):
        return _files_under(Path(path), frozenset())
    matches = map(Path, sorted(glob.glob(path, recursive=True)))
    fixed = len(Path(re.split(r"[*?[]", path)[0] + "_").parent.parts)
    return (
        file
        for match in matches
        if not any(_passed_over(p) for p in (match, *match.parents) if len(p.parts) > fixed)
        for file in _files_under(match, frozenset())
    )


def _files_under(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:  # A link may lead back up.
        for inner in sorted(path.iterdir()):
            if not (inner.name.startswith(".") or _passed_over(inner)):
                yield from _files_under(inner, above | {real})


def _passed_over(path: Path) -> bool:
    return path.name == "__pycache__" or made_by_plait(path)


def _is_built_in(declared: Any) -> bool:
    return declared.__module__.startswith("plait.")


def _own_fields(step: Step) -> dict[str, Any]:
    """Without those that it writes to, and those of a built-in step that it extends."""
    extended = (base for base in type(step).__mro__ if _is_built_in(base))
    inherited = {name for base in extended for name in getattr(base, "model_fields", ())}
    return step.model_dump(exclude={*inherited, *step.destinations})


def _names_files(key: str, value: str | PurePath) -> bool:
    if _WRITTEN_KEY.fullmatch(key):
        return False
    if isinstance(value, PurePath) or _PATH_KEY.fullmatch(key):
        return True
    if _TEXT_KEY.fullmatch(key):
        return False
    # A bare word such as "train" is not taken for a folder that happens to exist.
    return bool(_LOOKS_LIKE_PATH.fullmatch(value)) or os.path.isfile(value)


def _texts(data: Any, key: str) -> Iterator[tuple[str, str | PurePath]]:
    """Each string that could be a path, with its key. In `prompts: {a: b}` that is `prompts`."""
    if isinstance(data, Mapping):
        for name, value in data.items():
            kinds = (_PATH_KEY, _TEXT_KEY, _WRITTEN_KEY)
            telling = any(kind.fullmatch(str(name)) for kind in kinds)
            yield from _texts(value, str(name) if telling or not key else key)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _texts(value, key)
    elif isinstance(data, set | frozenset):
        yield from _texts(sorted(data, key=str), key)
    elif isinstance(data, str | PurePath) and 0 < len(str(data)) < _LONGEST_PATH:
        yield from [(key, data)] if str(data).isprintable() else ()
