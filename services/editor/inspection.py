"""What the compiler and the planner say of a model, in the form that the page draws.

The page shows a repeat's body once, so a node's id is its path without the numbers of the passes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from plait.errors import InputError, PlaitError
from plait.ops.assembly import assemble
from plait.ops.costs.tree import CostTree
from plait.ops.expressions import resolve
from plait.ops.findings import Fault, Findings
from plait.ops.graph import Graph, Origin, Site, flatten
from plait.ops.namespace import Body
from plait.ops.patterns import prefixes
from plait.ops.sizes import Symbolic
from plait.ops.tracing import Proceed, Tracer
from plait.ops.types import Precision
from plait.pipelines.models.model import Model
from plait.pipelines.planning.costing import wording
from plait.pipelines.planning.costing.report import Report
from plait.pipelines.training.budget import in_words
from plait.services.editor.drafts import is_stand_ins


def compiled(model: Model, precision: Precision) -> tuple[Graph, Findings]:
    """As far as its mistakes allow. Sizes that only a run can tell stay symbolic."""
    recording = Tracer(precision=precision, rewrites=[_blamed], origin=Origin(root="model"))
    settings = model.settings()
    return assemble(model.spec, {name: settings[name] for name in model.sizes}, recording)


def _blamed(site: Site, proceed: Proceed) -> Any:
    """A user's op, or one that is wired as it never expected, may fail in any way."""
    try:
        return proceed(site)
    except PlaitError:
        raise
    except Exception as error:
        raise InputError(f"{type(error).__name__}: {error}") from error


def describe_faults(findings: Findings, passes: Collection[str] = ()) -> list[dict[str, Any]]:
    """Each mistake once, with all the nodes that it is met at."""
    nodes: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for fault in (fault for fault in findings.faults if fault.path):
        nodes[fault.identity][_id_of(fault.path, passes)] = None
    real = (fault for fault in findings.distinct_faults() if not is_stand_ins(fault))
    return [{"nodes": [*nodes[fault.identity]], **_error(fault)} for fault in real]


def _error(fault: Fault) -> dict[str, str]:
    return {"place": fault.error.place, "message": fault.error.message, "hint": fault.error.hint}


def describe_nodes(
    findings: Findings, passes: Collection[str], report: Report | None
) -> dict[str, dict[str, Any]]:
    """By id. A node in a repeat has the shapes of the first pass, and the costs of all of them."""
    costs: dict[str, Counter[str]] = defaultdict(Counter)
    if report:
        _add_costs(report.tree, "", costs)
    nodes: dict[str, dict[str, Any]] = {}
    for path, result in findings.results.items():
        if (id := _id_of(path, passes)) in nodes:
            continue
        op, config = findings.ops.get(path, (None, {}))
        nodes[id] = {
            "op": op,
            "bypassed": path in findings.bypassed,
            "bodies": {key: body.op for key, body in config.items() if isinstance(body, Body)},
            "values": _plain_values(config),
            "outputs": {name: str(value.type) for name, value in flatten(result).items()},
            "costs": _figures(costs[id], costs[""]) if report else None,
        }
    return nodes


def describe_settings(model: Model) -> dict[str, str]:
    """What each comes to."""
    settings, values = model.settings(), {}
    for name, value in settings.items():
        with suppress(InputError):  # The nodes that read it say why.
            values[name] = resolve(value, settings)
    return _plain_values(values)


def describe_totals(report: Report, room: int | None) -> dict[str, Any]:
    return {
        "parameters": report.parameters,
        "estimated": report.estimated,
        "flops": wording.rounded(report.flops.training or 0),
        "unit": report.unit,
        "rows": report.settings["micro_batch_size"],
        "peak": in_words(report.memory.peak),
        "room": room and {"size": in_words(room), "used": report.memory.peak / room},
        "conditions": wording.conditions(report),
        "sections": wording.sections(report),
        "caveats": wording.caveats(report),
    }


def _id_of(path: str, passes: Collection[str]) -> str:
    kept = (prefix for prefix in prefixes(path)[1:] if prefix not in passes)
    return ".".join(prefix.rpartition(".")[2] for prefix in kept)


def _add_costs(part: CostTree, id: str, costs: Mapping[str, Counter[str]]) -> None:
    costs[id].update(
        parameters=part.parameters, flops=part.forward_flops, memory=part.retained_bytes
    )
    children = part.children
    if part.op == "control.repeat":
        children = tuple(node for each_pass in children for node in each_pass.children)
    for child in children:
        _add_costs(child, f"{id}.{child.name}".removeprefix("."), costs)


def _figures(own: Counter[str], whole: Counter[str]) -> dict[str, dict[str, Any]]:
    words = {
        "parameters": f"{wording.rounded(own['parameters'])} param{'s' * (own['parameters'] != 1)}",
        "flops": f"{wording.rounded(own['flops'])} FLOPs",
        "memory": in_words(own["memory"]),
    }
    return {
        cost: {"amount": own[cost], "text": text, "share": own[cost] / (whole[cost] or 1)}
        for cost, text in words.items()
    }


def _plain_values(values: Mapping[str, Any]) -> dict[str, str]:
    """The numbers, names and truth values among them, as text."""
    plain = int | float | str | Symbolic
    return {key: _text(value) for key, value in values.items() if isinstance(value, plain)}


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)
