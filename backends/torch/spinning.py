"""Keeps PyTorch's threads from spinning while other programs want the cores.

A thread of GNU OpenMP that waits spins for milliseconds before it sleeps. That is much faster on a
quiet machine. On a busy one it can hold the very core that its partner needs, at every small op.
The runtime reads its policy only once, but it also stops spinning for as long as it has more
threads than there are CPUs. So while the machine is busy, it is given an idle team of that size.
The threads that compute are unchanged, and so are the results.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.backends.torch.internals import start_idle_team

_STATISTICS = Path("/proc/stat")
_SECONDS_BETWEEN_LOOKS = 0.5
_TOLERATED_CORES = 0.4
"""How much of the threads' cores other programs may use. Ray and the driver take a little."""


class _Watcher(threading.Thread):
    """Compares what other programs use with the cores that the computing threads leave over."""

    threads = 1

    def run(self) -> None:
        """It takes two looks in a row to change, so that a write to MLflow does not count."""
        while True:
            if self._is_busy() and self._is_busy():
                with _idle_team():
                    while self._is_busy() or self._is_busy():
                        pass

    def _is_busy(self) -> bool:
        cpus = os.sched_getaffinity(0)
        before, start = _seconds_used_by_others(cpus), time.monotonic()
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        taken = (_seconds_used_by_others(cpus) - before) / (time.monotonic() - start)
        return self.threads > 1 and taken > len(cpus) - self.threads + _TOLERATED_CORES


_watcher = _Watcher(name="spinning", daemon=True)


def stop_spinning_when_busy(threads: int) -> None:
    """From now on, on Linux, unless the user has chosen how threads wait."""
    _watcher.threads = threads
    has_policy = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if threads > 1 and not (has_policy or _watcher.ident) and _STATISTICS.exists():
        _watcher.start()


def _seconds_used_by_others(cpus: set[int]) -> float:
    names, ticks = {f"cpu{number}" for number in cpus}, 0
    for name, *fields in map(str.split, _STATISTICS.read_text().splitlines()):
        if name in names:
            ticks += sum(map(int, fields[:3]))  # In programs, in niced ones and in the kernel.
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


@contextmanager
def _idle_team() -> Iterator[None]:
    """A team lasts as long as the thread that has started it."""
    over = threading.Event()

    def lead() -> None:
        start_idle_team(len(os.sched_getaffinity(0)) + 1)
        over.wait()

    threading.Thread(target=lead, name="idle team", daemon=True).start()
    try:
        yield
    finally:
        over.set()
