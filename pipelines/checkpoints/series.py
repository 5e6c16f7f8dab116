"""A training's curves. A checkpoint holds them, so that a resumed run shows them whole."""

from __future__ import annotations

from pathlib import Path

from plait.pipelines.checkpoints.checkpoint import Checkpoint
from plait.pipelines.context import Context
from plait.pipelines.store.formats import read_json, write_json

SERIES_FILE = "series.json"


class Series:
    """Reports points, and remembers them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._points: list[tuple[int, dict[str, float]]] = []

    def add(self, update: int, values: dict[str, float]) -> None:
        self._points.append((update, values))
        self._context.report(values, update)

    def replay(self, checkpoint: Checkpoint, without: tuple[str, ...]) -> None:
        """Add a checkpoint's points, except those whose names begin with one of `without`."""
        if SERIES_FILE in checkpoint.digests:
            for update, values in read_json(checkpoint.path / SERIES_FILE)["series"]:
                if not any(name.startswith(without) for name in values):
                    self.add(update, values)

    def latest(self, *names: str) -> dict[str, float]:
        """The last value of each, and of each source's under it."""
        found = {name: value for _, values in self._points for name, value in values.items()}
        return {n: v for n, v in found.items() if "/".join(n.split("/")[:2]) in names}

    def copy(self) -> Series:
        """The points so far."""
        copied = Series(self._context)
        copied._points = list(self._points)
        return copied

    def save(self, folder: Path) -> None:
        write_json(folder / SERIES_FILE, {"series": self._points})
