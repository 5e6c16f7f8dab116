"""The learning rate at each update."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from plait.ops.schema import Config


class Decay(NamedTuple):
    """How the rate falls from its peak, between the updates `start` and `end`."""

    shape: Literal["cosine", "linear"]
    start: int
    end: int
    final: float


class Schedule(Config):
    """A warm-up to the optimizer's rate, and then a decay."""

    kind: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """`wsd` holds the peak, and then decays linearly over the `cooldown`."""
    warmup: NonNegativeInt | None = None
    """Updates over which the rate climbs to its peak. One that outlasts the schedule is refused."""
    default_warmup: NonNegativeInt = Field(0, exclude=True)
    """The warm-up if none is set. A schedule no longer than this warms up for a tenth instead."""
    final: float = Field(0.1, ge=0, le=1)
    """The share of the peak that the rate decays to."""
    cooldown: float = Field(0.2, gt=0, le=1)
    """For `wsd`, the last share of the run."""
    steps: PositiveInt | None = None
    """Where the decay ends, if not with the run. Set it to stop a run part-way on its curve."""

    def warmup_in(self, total: int) -> int:
        """The warm-up of a run of `total` updates."""
        if self.warmup is not None:
            return self.warmup
        length = self.steps or total
        return self.default_warmup if self.default_warmup < length else length // 10

    def decay(self, total: int) -> Decay | None:
        if self.kind == "constant":
            return None
        start, end = self.warmup_in(total), self.steps or total
        if self.kind == "wsd":
            start = max(start, end - round(self.cooldown * end))
        return Decay("cosine" if self.kind == "cosine" else "linear", start, end, self.final)

    def hold_end(self, total: int) -> int | None:
        """The last update at the peak rate, in a schedule that holds that."""
        if self.kind not in ("wsd", "constant"):
            return None
        decay = self.decay(total)
        return min(decay.start, total) if decay else total

    def factor(self, done: int, total: int) -> float:
        """The share of the peak rate for the update that follows `done` others."""
        warmup = self.warmup_in(total)
        if done < warmup:
            return (done + 1) / (warmup + 1)
        if not (decay := self.decay(total)):
            return 1.0
        progress = min(1, max(0, done - decay.start) / max(1, decay.end - decay.start))
        left = (1 + math.cos(math.pi * progress)) / 2 if decay.shape == "cosine" else 1 - progress
        return self.final + (1 - self.final) * left
