"""The learning rate at each update."""

from __future__ import annotations

import math
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from plait.ops.schema import Config


class Schedule(Config):
    kind: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: NonNegativeInt = 0
    """Updates over which the rate climbs to its peak."""
    final: float = Field(0.1, ge=0, le=1)
    """The share of the peak that the rate decays to."""
    steps: PositiveInt | None = None
    """Where the decay ends, if not at `train.steps`. Set it to stop a run part-way on its curve."""

    def factor(self, done: int, total: int) -> float:
        """The share of the peak rate for the update that follows `done` others."""
        if done < self.warmup:
            return (done + 1) / (self.warmup + 1)
        if self.kind == "constant":
            return 1.0
        progress = min(1, (done - self.warmup) / max(1, (self.steps or total) - self.warmup))
        left = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final + (1 - self.final) * left
