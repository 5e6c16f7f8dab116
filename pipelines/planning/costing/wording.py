"""A report's figures in words, as both the terminal and the page show them."""

from __future__ import annotations

from plait.ops.costs.tree import CostTree
from plait.pipelines.planning.costing.duration import Duration
from plait.pipelines.planning.costing.report import Report
from plait.pipelines.training.budget import in_words

COLUMNS = ("parameters", "forward FLOPs", "retained")


def rounded(number: float) -> str:
    """To three digits, as in 1.25 G."""
    for prefix in ("", " k", " M", " G", " T", " P"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:,.0f} E"


def title_of(part: CostTree) -> str:
    return part.name if part.count == 1 else f"{part.name} (x{part.count})"


def figures_of(part: CostTree) -> tuple[str, str, str]:
    """Under `COLUMNS`, with nothing for 0."""
    return (
        f"{part.parameters:,}" if part.parameters else "",
        rounded(part.forward_flops) if part.forward_flops else "",
        in_words(part.retained_bytes) if part.retained_bytes else "",
    )


def sections(report: Report) -> dict[str, dict[str, str]]:
    """Labelled figures under their headings."""
    flops, memory = report.flops, report.memory
    about = "about " * report.estimated
    counts = {"total": report.parameters, "trainable": report.trainable, "active": report.active}
    work = {
        "forward": flops.forward,
        "training": flops.training,
        "of which recomputed": flops.recomputed,
    }
    done = {f"{label} matmul FLOPs": rounded(n) for label, n in work.items() if n}
    done["forward elementwise results"] = rounded(flops.elementwise or 0)
    peak = "at least, in all" if report.module else f"peak, during {memory.peak_during}"
    sizes = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "retained activations": None if report.module else memory.activations,
        "on the host, to load and save": memory.host,
        peak: memory.peak,
        "available": memory.available,
        "key-value cache, to generate": memory.key_value_cache,
    }
    return {
        "Parameters": {label: f"{about}{count:,}" for label, count in counts.items()},
        **({} if report.module else {f"Work for each {report.unit}": done}),
        "Memory for each worker": {label: in_words(n) for label, n in sizes.items() if n},
        **({"Training in all": report.length.figures(flops.training)} if report.length else {}),
    }


def timing(report: Report, duration: Duration) -> tuple[str, dict[str, str]]:
    """A heading and its figures."""
    figures = {f"{report.unit}s a second": f"{duration.rate:,.0f}"}
    if (hours := duration.hours) is not None:
        figures["hours"] = f"{hours:,.2f}" if hours >= 0.01 else "under 0.01"
    return f"Estimated time on {duration.devices} x {duration.device}", figures


def conditions(report: Report) -> str:
    sizes = {name: n for name, n in report.sizes.items() if name != "batch"}
    return ", ".join(f"{key}={value}" for key, value in {**report.settings, **sizes}.items())


def caveats(report: Report) -> list[str]:
    found = []
    if report.module:
        found.append(f"Plait cannot see into {report.module}: no FLOPs or activations are counted.")
    if report.assumed:
        listed = ", ".join(f"{name}={size:,}" for name, size in report.assumed.items())
        found.append(f"Only a run can tell some sizes. These figures assume {listed}.")
    if sensitive := report.placement_sensitive:
        more = f" and {len(sensitive) - 1} more" if len(sensitive) > 1 else ""
        found.append(
            f"The result depends on the micro-batch size and the workers: see {sensitive[0]}{more}."
        )
    if report.memory.refusal:
        opening = "At those sizes, a launch" if report.assumed else "A launch"
        found.append(f"{opening} would be refused: {report.memory.refusal}")
    return found
