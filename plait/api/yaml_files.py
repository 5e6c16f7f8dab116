"""Hydra's source for users' YAML files, which it reads only within limits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf

from plait.api.hydra_internals import FileConfigSource
from plait.errors import InputError

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_ENTRIES = 50_000
"""With every alias expanded."""


class UserFiles(FileConfigSource):
    """A folder of the user's config groups."""

    @staticmethod
    def scheme() -> str:
        return "plait"

    def file_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        text = read_text(path := self.file_of(config_path).resolve())
        return ConfigResult(
            config=load_yaml(text, path),
            path=f"file://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(_package_line(text)),
        )


def _package_line(text: str) -> str:
    """Hydra would not see it after another comment, such as one with the file's name."""
    comments = takewhile(lambda line: line[:1] in ("", "#"), map(str.strip, text.splitlines()))
    return next((line for line in comments if line.lstrip("# \t").startswith("@package")), "")


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"is larger than the limit of {MAX_BYTES:,} bytes", place=str(path))
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text", place=str(path), hint="save it as UTF-8") from None


def read_yaml_text(path: Path) -> str:
    """Decoded, and known to be small enough to load."""
    text = read_text(path)
    with _yaml_errors(path):
        _refuse_oversized(text, path)
    return text


def load_yaml(text: str, path: Path) -> DictConfig | ListConfig:
    with _yaml_errors(path):
        _refuse_oversized(text, path)
        return OmegaConf.create(text)


def _refuse_oversized(text: str, path: Path) -> None:
    """Counts from the parser's events, so that nothing is expanded."""
    entries = 0
    opened: list[tuple[str | None, int]] = []
    anchors: dict[str | None, int] = {}
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, entries))
            anchors[event.anchor] = MAX_ENTRIES  # An alias to it from inside has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = entries - before
        entries += anchors.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        place = f"{path}:{event.start_mark.line + 1}" if event.start_mark else str(path)
        if len(opened) > MAX_NESTING:
            raise InputError(f"is nested deeper than the limit of {MAX_NESTING}", place=place)
        if entries > MAX_ENTRIES:
            raise InputError(f"expands past the limit of {MAX_ENTRIES:,} entries", place=place)


@contextmanager
def _yaml_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        raise InputError(f"is not valid YAML: {problem}", place=place) from None
