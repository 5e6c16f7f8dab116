"""The backends that this machine has, a GPU or TPU among them if there is one."""

import pytest

from plait.backends.interface import Backend
from plait.backends.selection import probe_backends

BACKENDS = {choice.label: b for choice, b in probe_backends().items() if isinstance(b, Backend)}
CPU = BACKENDS["cpu"]
OTHERS = {label: backend for label, backend in BACKENDS.items() if backend is not CPU}

on_every_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
on_other_backends = pytest.mark.parametrize("backend", OTHERS.values(), ids=OTHERS)


def host(name):
    if f"{name}:cpu" not in BACKENDS:
        pytest.skip(f"the {name} backend is not installed")
    return BACKENDS[f"{name}:cpu"]


TORCH_DEVICE = "cuda" if "cuda" in BACKENDS else "cpu"
"""For the tests that call one of PyTorch's kernels on tensors of their own."""
