"""Samples the machine that a step runs on, under the names of MLflow's system metrics.

MLflow's own monitor would sample the driver's machine, which on a cluster has no GPU.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from plait.backends.choice import BackendChoice
from plait.pipelines.context import Event, Progress, SystemMetrics

_SECONDS_BETWEEN_SAMPLES = 10


def with_system_metrics(
    emit: Callable[[Event], None], backend: BackendChoice
) -> Callable[[Event], None]:
    """Now and then, a report of progress is followed by a sample."""
    uses_nvml, due = backend.device_kind == "gpu" and backend.name != "metal", 0.0
    psutil.cpu_percent()  # Each call gives the use since the one before.

    def sampling(event: Event) -> None:
        nonlocal due
        emit(event)
        if isinstance(event, Progress) and time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_SAMPLES
            emit(SystemMetrics(_host() | (_gpus() if uses_nvml else {})))

    return sampling


def _host() -> dict[str, float]:
    memory = psutil.virtual_memory()
    return {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": memory.used / 1e6,
        "system_memory_usage_percentage": memory.percent,
    }


def _gpus() -> dict[str, float]:
    """Those that this process was given. What a card or its driver does not tell is left out."""
    import pynvml

    found: dict[str, float] = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = given.split(",") if given else map(str, range(pynvml.nvmlDeviceGetCount()))
        for number, name in enumerate(names):
            if name.isdigit():
                card = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                card = pynvml.nvmlDeviceGetHandleByUUID(name)
            memory, gpu = pynvml.nvmlDeviceGetMemoryInfo(card), f"gpu_{number}"
            found[f"{gpu}_memory_usage_megabytes"] = memory.used / 1e6
            found[f"{gpu}_memory_usage_percentage"] = 100 * memory.used / memory.total
            with suppress(pynvml.NVMLError):
                used = pynvml.nvmlDeviceGetUtilizationRates(card).gpu
                found[f"{gpu}_utilization_percentage"] = used
                found[f"{gpu}_power_usage_watts"] = pynvml.nvmlDeviceGetPowerUsage(card) / 1000
    return found
