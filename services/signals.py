"""What Ctrl-C, SIGTERM and SIGHUP do to a launch, to its private Ray and to a worker.

A terminal that closes, Slurm and systemd signal every process at once. All must outlast that for
as long as training takes to save.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_ENDING = (signal.SIGTERM, signal.SIGHUP)
_SAVING = b"saving a checkpoint first; press Ctrl-C to leave without it\n"

told_to_end = threading.Event()
"""Whether this worker has had one of those signals since its task began."""


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which end a run as Ctrl-C does."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


@contextmanager
def interruptible(wind_down: Callable[[], bool]) -> Iterator[None]:
    """The first signal calls `wind_down`, and interrupts unless that promises to do so later.

    After it only Ctrl-C counts, since job schedulers repeat theirs.
    """
    received: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1 and wind_down():
            with suppress(OSError):  # The terminal may be gone.
                os.write(2, _SAVING)  # This may have cut into a `print`.
        elif len(received) == 1 or number == signal.SIGINT:
            raise KeyboardInterrupt

    before = {n: signal.signal(n, on_signal) for n in _catchable((signal.SIGINT, *_ENDING))}
    try:
        yield
    except KeyboardInterrupt:  # Ray's waits raise a plain one, whichever kind interrupted them.
        if received and received[0] in _ENDING:
            raise Terminated(received[0]) from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def deaf_children() -> Iterator[None]:
    """Processes that are started inside do not get SIGTERM or SIGHUP. Ray does so for Ctrl-C."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def listen_in_worker() -> None:
    """From now on these signals set `told_to_end`, and reach what the worker's step starts."""
    for number in _catchable(_ENDING):
        signal.signal(number, lambda number, frame: told_to_end.set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        told_to_end.clear()


def _catchable(numbers: Iterable[signal.Signals]) -> list[signal.Signals]:
    """Only the main thread sets handlers. What is ignored, as under `nohup`, stays so."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
