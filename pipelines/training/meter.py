"""Measures a running training: its speed, and its use of memory and the CPU."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from plait.backends.interpreter import bind_sizes
from plait.backends.process_group import ProcessGroup
from plait.ops.sizes import Size, evaluate
from plait.pipelines.data.batches import Batch
from plait.pipelines.training.budget import GIB, Budget
from plait.pipelines.training.rated_peaks import model_flops, products_in, rated_flops

FLOP_RATE, MFU, PADDING = "train/flops_per_second", "train/mfu", "train/padding"
MEMORY = "train/memory_gb"


class Meter:
    """Rates are over the time spent on updates alone, and are those of all workers together."""

    def __init__(
        self,
        budget: Budget,
        unit: str,
        tokens: Sequence[str],
        group: ProcessGroup,
        peak: Callable[[], int],
        device: str,
    ) -> None:
        """`tokens` are the inputs that are counted. `peak` gives the most bytes held so far."""
        self.unit, self.rate_name = unit, f"train/{unit}_per_second"
        self._update, self._work = budget.update, budget.worker.work.training
        settings, self._knows_work = budget.settings, budget.knows_work
        products = products_in(settings.precision, budget.backend)
        self._rated = rated_flops(device, products, settings.workers, settings.peak_tflops)
        self._model_work = model_flops(budget.worker) if self._rated else 0
        self._tokens, self._group, self._peak = tokens, group, peak
        self._cpu, self._wall = time.process_time(), time.perf_counter()
        self.restart()

    def restart(self) -> None:
        self._count, self._padded, self._start = 0, 0, time.perf_counter()
        self._sizes: Counter[tuple[tuple[str, int], ...]] = Counter()

    def add(self, micro_batches: Sequence[Batch], count: int) -> None:
        """One update's work. Its FLOPs are those of its matmuls, padding included."""
        inputs = self._update.measured.inputs
        self._sizes.update(tuple(bind_sizes(inputs, batch).items()) for batch in micro_batches)
        self._count += count
        self._padded += sum(math.prod(b[n].shape[:2]) for b in micro_batches for n in self._tokens)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        self._start += time.perf_counter() - before

    def figures(self) -> dict[str, float]:
        count, padded = (
            sum(map(int, self._group.gather(b"%d" % own))) for own in (self._count, self._padded)
        )
        rate = count / (time.perf_counter() - self._start)
        figures = {self.rate_name: rate, MEMORY: self._peak() / GIB}
        if padded:
            figures[PADDING] = 1 - count / padded
        if self._knows_work:
            figures[FLOP_RATE] = rate * self._each(self._work)
            if self._rated:
                figures[MFU] = rate * self._each(self._model_work) / self._rated
        return {**figures, "train/cpu_percent": self._cpu_percent()}

    def _each(self, flops: Size) -> float:
        """For each token or example so far."""
        total = sum(n * evaluate(flops, dict(sizes)) for sizes, n in self._sizes.items())
        return total / max(self._count, 1)

    def _cpu_percent(self) -> float:
        """This process's use of the CPU since the last call. One whole core is 100."""
        cpu, wall = time.process_time(), time.perf_counter()
        percent = 100 * (cpu - self._cpu) / (wall - self._wall)
        self._cpu, self._wall = cpu, wall
        return percent
