"""The files outside the store that a plan reads, which other machines may not have."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from plait.pipelines.plan import Plan, PlannedStep
from plait.pipelines.user_code import module_files

# Under any other key, a word such as "train" is not taken for a folder that happens to exist.
_PATH_KEY = re.compile(r"validation|source|resume|(.*_)?(path|file|folder|dir)s?")
_LOOKS_LIKE_PATH = re.compile(r".*[\w.][./]\w.*")
_LONGEST_PATH = 4096


def files_read(plan: Plan) -> dict[Path, str]:
    """Each file as the manifest spells it, with the place that names it."""
    found = dict.fromkeys(imported_files(plan), "imports")
    for planned in plan.steps.values():
        found |= dict.fromkeys(step_files(planned), planned.place)
    return found


def imported_files(plan: Plan) -> Iterator[Path]:
    here = Path.cwd().resolve()
    for name in plan.manifest.imports:
        for file in sorted(module_files(name)):
            yield file.relative_to(here) if file.is_relative_to(here) else file


def step_files(planned: PlannedStep) -> Iterator[Path]:
    config = planned.step.model_dump(mode="json", exclude=set(planned.step.destinations))
    for key, text in dict.fromkeys(_strings(config, "")):
        if _PATH_KEY.fullmatch(key) or _LOOKS_LIKE_PATH.fullmatch(text):
            yield from files_at(text)


def destinations(plan: Plan) -> dict[Path, str]:
    """Where steps write outside the store, with the place that names each."""
    return {
        Path(path).expanduser(): planned.place
        for planned in plan.steps.values()
        for field in planned.step.destinations
        if (path := getattr(planned.step, field))
    }


def files_at(text: str) -> Iterator[Path]:
    """The files that a path or a glob names; none if it is neither."""
    path = os.path.expanduser(text)
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    for match in matches:
        if os.path.isfile(match):
            yield Path(match)
        for folder, inner, names in os.walk(match, followlinks=True):
            inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
            files = (Path(folder, name) for name in sorted(names))
            yield from (file for file in files if file.is_file())


def _strings(data: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, Mapping):
        for name, value in data.items():
            yield from _strings(value, str(name))
    elif isinstance(data, list):
        for value in data:
            yield from _strings(value, key)
    elif isinstance(data, str) and 0 < len(data) < _LONGEST_PATH and data.isprintable():
        yield key, data
