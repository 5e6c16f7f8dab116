"""The file that is open in the editor, and the only code that writes one."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from codecs import BOM_UTF8
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from plait.errors import InputError
from plait.pipelines.files import partial_beside
from plait.pipelines.models.templates import OWN_MODELS, PACKAGED_MODELS


class ChangedOnDisk(InputError):
    """The file is no longer the one that the edits were made to."""


@dataclass
class Document:
    """A model's YAML."""

    name: str
    """What `model=` and `plait plan --model` know it by."""
    path: Path | None
    """None for a model that has weights, which is only shown."""
    packaged: bool = False
    """Whether the file is Plait's own, and so is saved as a copy."""
    default: str = ""
    """The text while there is no file."""

    @property
    def exists(self) -> bool:
        return bool(self.path and self.path.exists())

    def to_json(self) -> dict[str, Any]:
        content = self._read()
        return {
            "name": self.name,
            "path": str(self.path) if self.path and not self.packaged else None,
            "readOnly": not self.path,
            "exists": content is not None,
            "text": self.default if content is None else "".join(map(_unix, _lines(content))),
            "revision": _revision(content),
        }

    def save(self, text: str, revision: str, name: str | None = None) -> None:
        """With a `name`, as a file of `./conf/model`, which is then the one that is open."""
        if not self.path or (self.packaged and name is None):
            raise InputError(f"{self.name} is read-only")
        before = self._read()
        target = self.path if name is None else _own_model(name)
        content = _in_the_style_of(before or b"", text)
        if target.resolve() != self.path.resolve():
            _create(target, content)
        elif _revision(before) != revision:
            raise ChangedOnDisk(f"{target} has changed on disk since it was opened")
        elif content != before:
            _replace(target.resolve(), content)
        self.name, self.path, self.packaged = name or self.name, target, False

    def _read(self) -> bytes | None:
        return self.path.read_bytes() if self.path and self.exists else None


def _own_model(name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", name):
        raise InputError("a name starts with a letter, and has only letters, digits, _ and -")
    return OWN_MODELS / f"{name}.yaml"


def _create(path: Path, content: bytes) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists already", hint="choose another name")
    if (PACKAGED_MODELS / path.name).exists():
        raise InputError(
            f"{path} would take the place of Plait's own {path.stem} in every experiment here",
            hint="choose another name",
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} may not be written", hint="save a copy")
    partial = partial_beside(path)
    try:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _revision(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()


def _lines(content: bytes) -> list[str]:
    try:
        return [line.decode() for line in content.removeprefix(BOM_UTF8).splitlines(keepends=True)]
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text", hint="save it as UTF-8") from None


def _unix(line: str) -> str:
    return re.sub(r"\r\n?", "\n", line)


def _in_the_style_of(original: bytes, text: str) -> bytes:
    """A browser knows only `\\n`. Lines that stay keep their endings, and the file its mark."""
    old, new = _lines(original), _lines(text.encode())
    ending = "\r\n" if 2 * original.count(b"\r\n") > len(old) else "\n"
    lines = [line.replace("\n", ending) for line in new]
    for match in SequenceMatcher(None, [*map(_unix, old)], new, False).get_matching_blocks():
        lines[match.b : match.b + match.size] = old[match.a : match.a + match.size]
    return BOM_UTF8 * original.startswith(BOM_UTF8) + "".join(lines).encode()
