"""What a launch would do, worked out without running anything."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from plait.pipelines.planning.cache_misses import KeyHistory
from plait.pipelines.planning.costing.dry_run import cost_plan
from plait.pipelines.planning.costing.duration import Duration, estimate
from plait.pipelines.planning.costing.report import Report
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.branching import course_of
from plait.pipelines.scheduling.scheduler import task_for
from plait.pipelines.store import Record, Store


@dataclass(frozen=True)
class Preview:
    """Which steps are cached, and what the model costs."""

    steps: Mapping[str, Mapping[str, Any]]
    model: Report | None
    duration: Duration | None = None

    def timed(self, device: str | None, mfu: float | None) -> Preview:
        """With the time that its training would take on a device."""
        return replace(self, duration=estimate(self.model, device, mfu))

    def to_json(self) -> dict[str, Any]:
        # Through text, so that callers in Python get exactly what the command prints.
        return json.loads(json.dumps(asdict(self)))


def preview(plan: Plan, store: Store, *, local: bool = False) -> Preview:
    """`local` says that it would run on this machine, whose memory then counts."""
    steps, records = foresee(plan, store, KeyHistory(store.volume))
    for name, planned in plan.steps.items():
        is_next = name not in records and records.keys() >= set(planned.inputs.values())
        if is_next and planned.step.trains:
            task = task_for(plan, name, records, store)
            beginnings = replace(task, course=course_of(task)).beginnings
            if beginnings and (start := beginnings.reached()):
                steps[name]["reason"] += f"; goes on from update {start:,}"
    done = {name: store.artifact(record) for name, record in records.items()}
    return Preview(steps, cost_plan(plan, done, local=local))


def foresee(
    plan: Plan, store: Store, history: KeyHistory
) -> tuple[dict[str, dict[str, Any]], dict[str, Record]]:
    """Each step's wiring and state, and the records of those that are cached."""
    records: dict[str, Record] = {}
    steps: dict[str, dict[str, Any]] = {}
    for name, planned in plan.steps.items():
        if stale := [source for source in planned.inputs.values() if source not in records]:
            reason = f"follows {', '.join(dict.fromkeys(stale))}"
        elif record := (task := task_for(plan, name, records, store)).cached():
            records[name], reason = record, None
        else:
            reason = history.explain_miss(name, task.key)
        steps[name] = {
            "op": planned.step.op,
            "in": dict(planned.inputs),
            "backend": planned.setting.backend.name if planned.step.uses_backend else None,
            "resources": planned.resources.model_dump(exclude_defaults=True),
            "cached": reason is None,
            "reason": reason,
        }
    return steps, records
