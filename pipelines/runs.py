"""What a launch came to, and an index of them by run id that needs no tracking server."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from plait.errors import InputError
from plait.pipelines.files import read_json, write_json, write_text
from plait.pipelines.home import home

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
    """The artifact's folder."""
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

    def save(self, output: Path | None = None) -> None:
        """To the index, and as `result.json` in `output`."""
        if self.run_id:
            write_json(home() / "runs" / f"{self.run_id}.json", self.to_json())
        if output:
            write_text(output / "result.json", json.dumps(self.to_json(), indent=2) + "\n")


def is_run_id(text: str) -> bool:
    return bool(_RUN_ID.fullmatch(text))


def run_steps(run_id: str) -> dict[str, StepResult]:
    """A run's steps, the last first."""
    if not (path := home() / "runs" / f"{run_id}.json").exists():
        raise InputError(f"there is no run {run_id} in {home()}", hint="is PLAIT_HOME as it was?")
    return {name: StepResult(**step) for name, step in reversed(read_json(path)["steps"].items())}


def run_folders(run_id: str) -> list[Path]:
    """A run's artifacts and checkpoint folders, last step first. None if this is no run id."""
    steps = run_steps(run_id).values() if is_run_id(run_id) else ()
    return [Path(folder) for step in steps for folder in (step.path, step.checkpoints) if folder]
