"""What the folders of checkpoints are called, in the store and in a trained model's artifact."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

KEPT = "checkpoints"
"""The folder, inside a trained model's, of its earlier checkpoints. They are no part of it."""
BORROWED = "borrowed"
"""An empty file that marks another training's checkpoint, which this one only starts from."""


def name_for(update: int) -> str:
    return f"update-{update:09d}"


def updates_among(names: Iterable[str]) -> list[int]:
    """Newest first."""
    found = (re.fullmatch(r"update-(\d{9})", name) for name in names)
    return sorted({int(name[1]) for name in found if name}, reverse=True)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By update, newest first."""
    updates = updates_among(path.name for path in folder.glob("*"))
    return {update: folder / name_for(update) for update in updates}


def own_checkpoints_in(folder: Path) -> dict[int, Path]:
    found = checkpoints_in(folder).items()
    return {update: path for update, path in found if not (path / BORROWED).exists()}


def is_kept(kind: str, file: str) -> bool:
    """Whether a file of an artifact of this kind belongs to an earlier checkpoint."""
    return kind == "model" and file.startswith(f"{KEPT}/update-")
