"""Writing files and folders so that they appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"


def partial_beside(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f"{PARTIAL}{target.name}-{uuid.uuid4().hex[:8]}")


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target` if the block succeeds, replacing any that is there."""
    folder = partial_beside(target)
    folder.mkdir()
    try:
        if target.is_dir():
            _take_permissions(folder, target)
        yield folder
        publish(folder, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(folder: Path, target: Path) -> None:
    """Rename a folder once it is on the disk, replacing any that is there."""
    for path in folder.rglob("*"):
        flush(path)
    old = partial_beside(target)
    try:
        if target.exists():
            target.rename(old)
        folder.rename(target)
        flush(target.parent)
    finally:
        shutil.rmtree(old, ignore_errors=True)


def discard(folder: Path) -> None:
    """Remove a folder, if it is there. Nobody finds half of it."""
    with suppress(FileNotFoundError):
        doomed = folder.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def write_tensors(path: Path, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
    """A safetensors file with the mode of any other new file. The library makes each 0600."""
    from safetensors.numpy import save_file

    path.touch()
    usual = path.stat().st_mode
    save_file(arrays, path, metadata)
    with suppress(OSError):  # A file system without modes.
        path.chmod(usual)


def files_among(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def write_text(path: Path, text: str) -> None:
    partial = partial_beside(path)
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path, *, shared: bool = True) -> None:
    """Stored files are never changed in place, so folders can share one. A user's may be."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if shared:
        with suppress(OSError):  # Another file system, or one without links.
            return os.link(source, target)
    shutil.copyfile(source, target)


def _take_permissions(folder: Path, original: Path) -> None:
    with suppress(OSError):  # A group that the user is not in.
        os.chown(folder, -1, original.stat().st_gid)
    with suppress(OSError):  # A file system without modes.
        shutil.copystat(original, folder)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
