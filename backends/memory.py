"""How much memory a backend's device has on this machine, and the most that has been used."""

from __future__ import annotations

import ctypes
import importlib
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.backends.choice import BackendChoice

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_STATUS = Path("/proc/self/status")


def is_host_memory(choice: BackendChoice) -> bool:
    """Apple's GPUs have no memory of their own."""
    return choice.device_kind == "cpu" or choice.name == "metal"


def capacity(choice: BackendChoice) -> int:
    """In bytes. For an accelerator with its own memory, this imports the framework."""
    if is_host_memory(choice):
        return _host_capacity()
    if choice.name == "cuda":
        cuda = importlib.import_module("torch").cuda
        return cuda.get_device_properties(cuda.current_device()).total_memory
    return _jax_statistics(choice)["bytes_limit"]


def watch_peak(choice: BackendChoice) -> Callable[[], int]:
    """A function that gives the most bytes in use at any time from now on.

    An accelerator's allocator counts tensors. The host's figure is how far the process's resident
    memory has grown, so it also has the framework's own buffers and what malloc holds back.
    """
    if choice.name == "cuda":
        cuda = importlib.import_module("torch").cuda
        cuda.reset_peak_memory_stats()
        return cuda.max_memory_allocated
    if choice.name == "metal":
        mlx = importlib.import_module("mlx.core")
        mlx.reset_peak_memory()
        return mlx.get_peak_memory
    if choice.device_kind != "cpu":
        return lambda: _jax_statistics(choice)["peak_bytes_in_use"]
    return _watch_process()


def _jax_statistics(choice: BackendChoice) -> dict[str, Any]:
    jax = importlib.import_module("jax")
    return jax.local_devices(backend=choice.device_kind)[0].memory_stats()


def _host_capacity() -> int:
    import psutil

    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file()]
    return min([psutil.virtual_memory().total, *(int(n) for n in limits if n.isdigit())])


def _watch_process() -> Callable[[], int]:
    import psutil

    # A worker that has run other steps still holds their freed memory, and their high-water mark.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):  # Only Linux can lower the mark, and some sandboxes forbid it.
        Path("/proc/self/clear_refs").write_text("5")
    process = psutil.Process()
    before, old_mark = process.memory_info().rss, _high_water_mark()
    most = before

    def peak() -> int:
        nonlocal most
        mark = _high_water_mark()
        most = max(most, process.memory_info().rss, mark if mark > old_mark else 0)
        return most - before

    return peak


def _high_water_mark() -> int:
    if _STATUS.is_file() and (found := re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text())):
        return int(found[1]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0
