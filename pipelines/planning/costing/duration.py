"""How long a training would take on a named device, at an assumed share of its rated peak."""

from __future__ import annotations

from dataclasses import dataclass

from plait.errors import InputError, suggest
from plait.pipelines.planning.costing.report import Report
from plait.pipelines.training.rated_peaks import RATINGS, TERA

USUAL_MFU = 0.4
"""What llm.c reaches for GPT-2 small on an H100."""


@dataclass(frozen=True)
class Duration:
    """An estimate, and what it assumes."""

    device: str
    devices: int
    precision: str
    peak_tflops: float
    """Of each device, in that precision."""
    mfu: float
    rate: float
    """Tokens or examples a second."""
    hours: float | None
    """None if the training's length is not known."""

    def assumption(self) -> str:
        return (
            f"The time assumes an MFU of {100 * self.mfu:g}% of {self.peak_tflops:g} TFLOP/s in "
            f"{self.precision} on each device, and no evaluation or checkpoints. Small models "
            "reach far less: give --mfu the train/mfu of a short run."
        )


def estimate(report: Report | None, device: str | None, mfu: float | None) -> Duration | None:
    """None unless a device is named, or the settings give its peak."""
    given = report.settings.get("peak_tflops") if report else None
    if not (device or given or mfu is not None):
        return None
    if report and report.module:
        if not (device or mfu is not None):
            return None
        raise InputError(f"the FLOPs of {report.module} are not known", place="--device")
    if not (report and report.flops.model):
        raise InputError("nothing here trains with matrix products", place="--device")
    if not (device or given):
        raise InputError("needs a device", place="--mfu", hint="give --device or train.peak_tflops")
    mfu = USUAL_MFU if mfu is None else mfu
    if not 0 < mfu <= 1:
        raise InputError(f"should be above 0 and at most 1, got {mfu:g}", place="--mfu")
    precision, workers = report.settings["precision"], report.settings["workers"]
    peak = given or _rated_tflops(str(device).lower(), precision)
    rate = mfu * peak * TERA * workers / report.flops.model
    hours = sum(report.length.seen.values()) / rate / 3600 if report.length else None
    return Duration(device or "device", workers, precision, peak, mfu, rate, hours)


def _rated_tflops(device: str, precision: str) -> float:
    own = "or give the device's TFLOP/s as train.peak_tflops"
    if device not in RATINGS:
        hint = f"{suggest(device, RATINGS)}; {own}"
        raise InputError(f"no rated peak is known for {device!r}", place="--device", hint=hint)
    rated = RATINGS[device].tflops
    if precision not in rated:
        hint = f"it has one for {', '.join(rated)}; set train.precision, {own}"
        raise InputError(f"{device} has no rated peak in {precision}", place="--device", hint=hint)
    return rated[precision]
