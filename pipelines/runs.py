"""What a launch came to, and an index of them by run id that needs no tracking server."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from plait.errors import InputError
from plait.pipelines.files import write_text
from plait.pipelines.home import home, manifest_store
from plait.pipelines.store import Store, store_at
from plait.pipelines.store.remote import fetch, is_stored_remotely
from plait.pipelines.store.volume import Volume

State = Literal["waiting", "running", "ran", "cached", "failed", "skipped"]
Status = Literal["running", "finished", "failed", "killed", "stopped"]
"""`stopped` is a trial that a search gave up on."""

_RUN_ID = re.compile(r"[0-9a-f]{32}")


@dataclass
class StepResult:
    op: str
    state: State = "waiting"
    seconds: float = 0.0
    key: str | None = None
    path: str | None = None
    """The artifact's folder, or its URL."""
    checkpoints: str | None = None
    """Where an unfinished step's checkpoints are."""
    reason: str | None = None
    """Why it could not come from the cache."""
    error: str | None = None


@dataclass
class RunResult:
    status: Status = "running"
    run_id: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    steps: dict[str, StepResult] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["metrics"] = {
            name: int(value)
            if name.endswith(("/count", "/parameters")) and value % 1 == 0
            else value
            for name, value in self.metrics.items()
        }
        for name, step in fields["steps"].items():
            fields["steps"][name] = {key: v for key, v in step.items() if v is not None}
        return fields

    def save(self, store: Store, output: Path | None = None) -> None:
        """As `result.json` in `output`, and to the indexes: this machine's and the store's."""
        if output:
            write_text(output / "result.json", json.dumps(self.to_json(), indent=2) + "\n")
        for volume in (Volume(str(home())), store.volume) if self.run_id else ():
            volume.write(f"runs/{self.run_id}.json", self.to_json())


def is_run_id(text: str) -> bool:
    return bool(_RUN_ID.fullmatch(text))


def run_steps(run_id: str) -> dict[str, StepResult]:
    """A run's steps, the last first. `fetch` gives a local folder for any of their paths."""
    places = [Volume(str(home())), store_at(manifest_store.get()).volume]
    for volume in places:
        if run := volume.read(f"runs/{run_id}.json"):
            return {name: StepResult(**step) for name, step in reversed(run["steps"].items())}
    raise InputError(
        f"there is no run {run_id} in {' or '.join(volume.location for volume in places)}",
        hint="are PLAIT_HOME and PLAIT_STORE as they were?",
    )


def run_folders(reference: str) -> Iterator[Path]:
    """A run's artifacts and checkpoint folders, last step first, each fetched as it is reached.

    An address in a store at a URL gives that one folder, and anything else gives none.
    """
    if is_stored_remotely(reference):
        yield fetch(reference)
    for step in run_steps(reference).values() if is_run_id(reference) else ():
        yield from (fetch(folder) for folder in (step.path, step.checkpoints) if folder)
