"""Finds the file and line at which the user wrote the key that an error is about."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import yaml

from plait.api.yaml_files import read_yaml_text

_GLOBAL = re.compile(r"^#\s*@package\s+_global_", re.M)


def line_of(place: str, files: Sequence[tuple[Path, str]], typed: Collection[str]) -> str | None:
    """As `FILE:LINE`. `files` are in the order of merging, and the `typed` keys come after them."""
    key = place.partition(" ")[0]
    if any(f"{key}.".startswith(f"{given}.") for given in typed if "." in given or given == key):
        return None
    lines = dict(pair for folder, name in files for pair in _lines(folder, name))
    return next((lines[each] for each in _spellings(key, lines) if each in lines), None)


def _spellings(key: str, written: Collection[str]) -> Iterator[str]:
    """An error names a model's node by its path, as `model.layers.0.attn`, innermost last."""
    yield key
    section, _, path = key.partition(".")
    if section == "model" and path:
        yield f"model.graph.{path}"
        outermost, *inner = path.split(".")
        for node in reversed(inner):
            pattern = rf"model\.definitions\.[^.]+\.graph\.{re.escape(node)}"
            if len(found := [each for each in written if re.fullmatch(pattern, each)]) == 1:
                yield found[0]
        yield f"model.graph.{outermost}"


def _lines(folder: Path, name: str) -> Iterator[tuple[str, str]]:
    text = read_yaml_text(folder / name)
    is_by_path = folder == Path()  # As in `model=mine.yaml`.
    group, slash, _ = ("model/" if is_by_path else name).partition("/")
    shown = os.path.relpath((folder / name).resolve())
    prefix = f"{group}." if slash and not _GLOBAL.search(text) else ""
    for key, line in _keys(yaml.compose(text, yaml.SafeLoader), prefix):
        yield key, f"{shown}:{line}"


def _keys(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield f"{prefix}{key.value}", key.start_mark.line + 1
            yield from _keys(value, f"{prefix}{key.value}.")
