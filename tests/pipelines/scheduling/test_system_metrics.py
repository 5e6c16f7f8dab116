"""NVIDIA's library is a stand-in here. Its calls have the names of the real one's."""

from types import SimpleNamespace

import pynvml

from plait.backends.choice import BackendChoice
from plait.pipelines.context import Progress, SystemMetrics
from plait.pipelines.scheduling.system_metrics import with_system_metrics


def samples():
    events = []
    emit = with_system_metrics(events.append, BackendChoice(name="cuda"))
    for done in range(3):
        emit(Progress(done, 3))
    return [event.values for event in events if isinstance(event, SystemMetrics)]


def test_only_the_steps_own_gpu_is_sampled(monkeypatch):
    def unsupported(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    for name, call in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=card * 1e9, total=12e9),
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=90 + card),
        "nvmlDeviceGetPowerUsage": unsupported,
    }.items():
        monkeypatch.setattr(pynvml, name, call)
    (sample,) = samples()
    assert {name: n for name, n in sample.items() if name.startswith("gpu")} == {
        "gpu_0_memory_usage_megabytes": 3000,
        "gpu_0_memory_usage_percentage": 25,
        "gpu_0_utilization_percentage": 93,
    }


def test_without_a_driver_the_host_is_still_sampled(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    (sample,) = samples()
    assert 0 < sample["system_memory_usage_percentage"] < 100
    assert not [name for name in sample if name.startswith("gpu")]
