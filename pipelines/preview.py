"""What a launch would do, worked out without running anything."""

from __future__ import annotations

from typing import Any

from plait.pipelines.models.model import Model
from plait.pipelines.plan import Plan
from plait.pipelines.scheduler import history_label, task_for
from plait.pipelines.store import Record, Store


def preview(plan: Plan, store: Store) -> dict[str, Any]:
    records: dict[str, Record] = {}
    steps: dict[str, dict[str, Any]] = {}
    for name, planned in plan.steps.items():
        if stale := [source for source in planned.inputs.values() if source not in records]:
            reason = f"follows {', '.join(dict.fromkeys(stale))}"
        elif record := (task := task_for(plan, name, records, store)).cached():
            records[name], reason = record, None
        else:
            reason = store.explain_miss(history_label(plan, name), task.key)
        steps[name] = {
            "op": planned.step.op,
            "in": dict(planned.inputs),
            "backend": planned.setting.backend.name if planned.step.uses_backend else None,
            "resources": planned.resources.model_dump(exclude_defaults=True),
            "cached": reason is None,
            "reason": reason,
        }
    types = plan.retyped({name: record.type for name, record in records.items()})
    models = [types[name] for name in plan.steps if isinstance(types[name], Model)]
    return {"steps": steps, "model": _describe(models[-1]) if models else None}


def _describe(model: Any) -> dict[str, Any]:
    count = sum(variable.value.type.size for variable in model.graph().parameters.values())
    return {"parameters": count if isinstance(count, int) else str(count)}
