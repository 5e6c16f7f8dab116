"""Hydra's source for users' YAML files, which it reads only within limits."""

from __future__ import annotations

from pathlib import Path

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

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

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path)).resolve()
        text = read_yaml_text(path)
        try:
            config = OmegaConf.create(text)
        except yaml.YAMLError as error:
            raise _not_yaml(path, error) from None
        return ConfigResult(
            config=config,
            path=f"file://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(text),
        )


def read_yaml_text(path: Path) -> str:
    """Decoded, and known to be small enough to load."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"is larger than the limit of {MAX_BYTES:,} bytes", place=str(path))
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text", place=str(path), hint="save it as UTF-8") from None
    try:
        _refuse_oversized(text, path)
    except yaml.YAMLError as error:
        raise _not_yaml(path, error) from None
    return text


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


def _not_yaml(path: Path, error: yaml.YAMLError) -> InputError:
    mark = getattr(error, "problem_mark", None)
    place = f"{path}:{mark.line + 1}" if mark else str(path)
    return InputError(f"is not valid YAML: {getattr(error, 'problem', error)}", place=place)
