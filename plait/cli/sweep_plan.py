"""What `plait plan -m` prints."""

from __future__ import annotations

from collections.abc import Iterator

from plait.cli.display import aligned
from plait.pipelines.scheduling.sweep_preview import Limb, SweepPreview
from plait.pipelines.training.budget import in_words


def sweep_plan(preview: SweepPreview) -> Iterator[str]:
    """Its paragraphs."""
    yield f"{len(preview.trials):,} trial(s), all checked"
    counts = [(name, f"{n['cached']:,}", f"{n['run']:,}") for name, n in preview.steps.items()]
    yield aligned([("step", "cached", "to run"), *counts], numbers=2)
    limbs = [found for root in preview.tree for found in root.walk()]
    if limbs:
        rows = [_row(preview, depth, limb) for depth, limb in limbs]
        yield aligned([("updates", "step", "of", "branch point"), *rows])
    if any(limb.end is None for _, limb in limbs):
        yield "Some lengths are known only once the data is read. What they share is found then."
    elif asked := preview.updates["asked"]:
        computed, points = preview.updates["computed"], preview.branch_points
        yield f"{computed:,} of {asked:,} updates are to run: {1 - computed / asked:.0%} are saved."
        if points["count"]:
            yield f"{points['count']:,} branch point(s) take about {in_words(points['bytes'])}."


def _row(preview: SweepPreview, depth: int, limb: Limb) -> tuple[str, ...]:
    if limb.end is None:
        updates = "not known yet"
    else:
        updates = f"{limb.start + 1:,} to {limb.end:,}" if limb.end > limb.start else "none more"
    (first, *others), size = limb.trials, in_words(limb.bytes) if limb.branches else ""
    whose = f"{len(limb.trials)} trials" if others else " ".join(preview.trials[first]["overrides"])
    return "  " * depth + updates, limb.step, whose, size
