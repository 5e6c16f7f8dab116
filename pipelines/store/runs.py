"""What a launch came to: the contents of a run's `result.json`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from plait.pipelines.files import write_text
from plait.pipelines.store import Store
from plait.pipelines.store.home import home
from plait.pipelines.store.run_model import RunModel
from plait.pipelines.store.volume import Volume

State = Literal["waiting", "running", "ran", "cached", "failed", "skipped"]
Status = Literal["running", "finished", "failed", "killed", "stopped"]
"""`stopped` is a trial that a search gave up on."""


@dataclass
class StepResult:
    """How one step of a run went."""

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

    @property
    def in_words(self) -> str:
        """Its state, for people. One that was only interrupted has no error."""
        return "cut short" if self.state == "failed" and not self.error else self.state


@dataclass
class RunResult:
    """A run's status, metrics, steps and model."""

    status: Status = "running"
    run_id: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    steps: dict[str, StepResult] = field(default_factory=dict)
    model: RunModel | None = None
    name: str | None = None
    """As the dashboard shows it."""
    started: float | None = None
    """In seconds since 1970. Format 1 has neither this nor a name."""
    user: str | None = None
    url: str | None = None
    """Its page, if it is logged to a server."""
    resumed_from: str | None = None
    """The run whose checkpoint it went on from."""
    uses: list[str] = field(default_factory=list)
    """The runs that its manifest names."""

    @staticmethod
    def from_json(fields: dict[str, Any]) -> RunResult:
        steps = {name: StepResult(**step) for name, step in fields["steps"].items()}
        run = RunResult(fields["status"], fields["run_id"], fields["metrics"], steps)
        run.name, run.started = fields.get("name"), fields.get("started")
        run.user, run.resumed_from = fields.get("user"), fields.get("resumed_from")
        run.url, run.uses = fields.get("url"), fields.get("uses", [])
        if model := fields.get("model"):
            run.model = RunModel(tuple(model["lineage"]), model["checkpoint"])
        return run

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
        del fields["model"]
        if model := self.model:
            fields["model"] = {
                "step": model.step,
                "checkpoint": model.checkpoint,
                "path": model.address(self.steps[model.step].path),
                "lineage": list(model.lineage),
            }
        return fields

    def save(self, store: Store, output: Path | None = None) -> None:
        """As `result.json` in `output`, and to the indexes: this machine's and the store's."""
        if output:
            write_text(output / "result.json", json.dumps(self.to_json(), indent=2) + "\n")
        for volume in (Volume(str(home())), store.volume) if self.run_id else ():
            volume.write(f"runs/{self.run_id}.json", self.to_json())
