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
        self._held: tuple[int, dict[str, float]] | None = None

    def add(self, update: int, values: dict[str, float]) -> None:
        self._points.append((update, values))
        self._context.report(values, update)

    def hold(self, update: int, values: dict[str, float]) -> None:
        """A point that is on the curve only of a training that ends at this update."""
        self._held = update, values

    def end_at(self, update: int) -> None:
        if self._held and self._held[0] == update:
            self.add(*self._held)

    def replay(self, checkpoint: Checkpoint, without: tuple[str, ...]) -> None:
        """Add a checkpoint's points, except those whose names begin with one of `without`."""
        if SERIES_FILE in checkpoint.digests:
            fields = read_json(checkpoint.path / SERIES_FILE)
            self._held = fields.get("held")
            for update, values in fields["series"]:
                if not any(name.startswith(without) for name in values):
                    self.add(update, values)

    def latest(self, *names: str) -> dict[str, float]:
        """The last value of each, and of each source's under it."""
        found = {name: value for _, values in self._points for name, value in values.items()}
        return {n: v for n, v in found.items() if "/".join(n.split("/")[:2]) in names}

    def copy(self) -> Series:
        """The points so far."""
        copied = Series(self._context)
        copied._points, copied._held = list(self._points), self._held
        return copied

    def save(self, folder: Path) -> None:
        write_json(folder / SERIES_FILE, {"series": self._points, "held": self._held})
