"""L-BFGS: the host asks another learner for losses and gradients, and chooses the step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.backends.interpreter import Array
from plait.backends.learner import Checks, Learner, MicroBatches, Outcome, Totals
from plait.ops.lazy import Weight
from plait.ops.update import LOSS_COUNT, LOSS_SUM

Vector: TypeAlias = NDArray[Any]

# The limits of torch.optim.LBFGS.
_FLAT_GRADIENT, _NO_CHANGE = 1e-7, 1e-9
_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9


class Iterate(NamedTuple):
    """Flat weights, with the loss and gradient there."""

    weights: Vector
    loss: float
    gradient: Vector


class TrialStep(NamedTuple):
    """A step length that was tried, and the slope along the direction there."""

    step: float
    slope: float
    point: Iterate


class SearchingLearner(Learner):
    """Moves the weights of another learner by a line search."""

    def __init__(self, inner: Learner) -> None:
        """It has no arrays of its own. The history is among those of `inner`."""
        assert inner.update.search
        self._inner, self._config = inner, inner.update.search.config
        self.backend, self.update, self.graph = inner.backend, inner.update, inner.graph
        self.compiled, self.variables, self.arrays = inner.compiled, inner.variables, inner.arrays
        self._direct = self.backend.compile(self.update.graph)
        self._evaluations = 0

    def accumulate(self, micro_batches: MicroBatches, seed: int) -> tuple[Totals, Checks]:
        self._evaluations += 1
        return self._inner.accumulate(micro_batches, seed)

    def apply(self, totals: Totals, lr: float, seed: int) -> Array:
        raise TypeError("a line search evaluates the model again, so it needs all of `step`")

    def assign(self, arrays: Mapping[str, Weight]) -> None:
        self._inner.assign(arrays)

    def step(self, micro_batches: MicroBatches, lr: float, seed: int) -> Outcome:
        """Its figures are those from before the update, as with every other rule."""

        def evaluate(weights: Vector) -> Iterate:
            self._set(weights)
            return self._point(weights, self.accumulate(micro_batches, seed)[0])

        self._evaluations = 0
        totals, checks = self.accumulate(micro_batches, seed)
        start = self._point(self._flat(self.arrays), totals)
        if math.isfinite(start.loss):
            self._set(self._minimise(evaluate, start, lr))
        norm = self.backend.place(np.asarray(np.linalg.norm(start.gradient)))
        return Outcome(totals[LOSS_SUM], totals[LOSS_COUNT], norm, checks)

    def _minimise(self, evaluate: Callable[[Vector], Iterate], point: Iterate, lr: float) -> Vector:
        iterations = self._config["max_iter"]
        for left in reversed(range(iterations)):
            if np.abs(point.gradient).max() <= _FLAT_GRADIENT:
                break
            direction, step = self._direction(point)
            if point.gradient @ direction > -_NO_CHANGE:
                break
            before = point
            if self._config["line_search"] == "strong_wolfe":
                point = strong_wolfe(evaluate, point, direction, lr * step)
            elif left:
                point = evaluate(point.weights + lr * step * direction)
            else:
                return point.weights + lr * step * direction
            moved = np.abs(point.weights - before.weights).max()
            stalled = moved <= _NO_CHANGE or abs(point.loss - before.loss) < _NO_CHANGE
            if stalled or self._evaluations >= iterations * 5 // 4:
                break
        return point.weights

    def _direction(self, point: Iterate) -> tuple[Vector, float]:
        given = {"weights": point.weights, "gradient": point.gradient}
        result = self._direct(self.arrays | self.backend.feed(self.update.graph, given), 0)
        self.arrays.update(result.updates)
        direction, step = (self.backend.fetch(result.outputs[n]) for n in ("direction", "step"))
        return direction, float(step)

    def _point(self, weights: Vector, totals: Totals) -> Iterate:
        loss, count = (float(self.backend.fetch(totals[name])) for name in (LOSS_SUM, LOSS_COUNT))
        return Iterate(weights, loss / (count or 1), self._flat(totals, "gradient.") / (count or 1))

    def _flat(self, arrays: Totals, prefix: str = "") -> Vector:
        parts = (self.backend.fetch(arrays[prefix + name]) for name in self.update.differentiated)
        return np.concatenate([part.ravel() for part in parts])

    def _set(self, weights: Vector) -> None:
        shapes = {name: tuple(self.arrays[name].shape) for name in self.update.differentiated}
        parts = np.split(weights, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
        self.assign({n: part.reshape(shapes[n]) for n, part in zip(shapes, parts, strict=True)})


def strong_wolfe(
    evaluate: Callable[[Vector], Iterate], start: Iterate, direction: Vector, step: float
) -> Iterate:
    """A point along `direction` that is clearly lower and flatter, or else the lowest one tried.

    `low` is the best trial so far. Once there is a `high`, such a point lies between the two.
    """
    origin = low = TrialStep(0.0, float(start.gradient @ direction), start)
    high: TrialStep | None = None
    for _ in range(25):
        point = evaluate(start.weights + step * direction)
        trial = TrialStep(step, float(point.gradient @ direction), point)
        promised = start.loss + _SUFFICIENT_DECREASE * step * origin.slope
        previous = low
        if not (point.loss <= promised and point.loss < low.point.loss):  # True of NaN too.
            high = trial
        elif abs(trial.slope) <= -_CURVATURE * origin.slope:
            return point
        else:
            if trial.slope * (step - low.step) >= 0:
                high = low
            low = trial
        if high is None:
            step = _interpolate(previous, low, 1.1 * step, 10 * step)
            continue
        left, right = sorted((low.step, high.step))
        if (right - left) * np.abs(direction).max() < _NO_CHANGE:
            break
        margin = (right - left) / 10
        step = _interpolate(low, high, left + margin, right - margin)
    return low.point


def _interpolate(a: TrialStep, b: TrialStep, least: float, most: float) -> float:
    """Where the cubic through two trials is lowest, within bounds; or the middle of those."""
    span = b.step - a.step
    bend = a.slope + b.slope - 3 * (b.point.loss - a.point.loss) / span
    square = bend * bend - a.slope * b.slope
    root = math.copysign(math.sqrt(square), span) if 0 <= square < math.inf else math.nan
    divisor = b.slope - a.slope + 2 * root
    lowest = b.step - span * (b.slope + root - bend) / divisor if divisor else math.nan
    return min(max(lowest, least), most) if math.isfinite(lowest) else (least + most) / 2
