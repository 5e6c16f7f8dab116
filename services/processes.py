"""The environment that makes a backend step's process quick."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.planning.plan import PlannedStep
from plait.pipelines.store.home import OWNER_ONLY, home, private_folder, writable_home
from plait.services.environment import unless_set

# By default glibc gives each update's tensors back to the system, and faults them in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(512 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2 * 2**30),
    "MALLOC_ARENA_MAX": "1",  # The other arenas unmap their heaps whatever the thresholds.
}
# The buffers of each layer's gather would never be reused, and come to several times the model.
_WHEN_SHARDED = {**KEEP_FREED_MEMORY, "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20)}


def starting_variables(planned: PlannedStep) -> dict[str, str]:
    """Read only as a process starts. Ray keeps such a process for tasks that ask for the same."""
    if not (planned.step.uses_backend and planned.setting.backend.device_kind == "cpu"):
        return {}
    sharded = planned.step.team_size() > 1 and getattr(planned.step, "strategy", "") == "fsdp"
    malloc = _WHEN_SHARDED if sharded else KEEP_FREED_MEMORY
    # Each step sets its own threads. With none set, Ray would call `torch.set_num_threads`.
    return {**unless_set(malloc), "OMP_NUM_THREADS": "1"}


def compile_caches() -> dict[str, str]:
    """Set them before a framework is imported. Machine code fits only the host that made it."""
    folder = _compiled_code() / platform.node()
    torch, jax = str(folder / "torch"), str(folder / "jax")
    return unless_set({"TORCHINDUCTOR_CACHE_DIR": torch, "JAX_COMPILATION_CACHE_DIR": jax})


def _compiled_code() -> Path:
    """What lies here gets executed, so it is its owner's alone even in a home that is shared."""
    folder = home() / "compiled"
    with suppress(InputError, OSError):  # A node that compiles nothing needs no home.
        writable_home()
        if folder.exists() and folder.stat().st_uid != os.getuid():
            folder = folder.with_name(f"compiled-{os.getuid()}")
        private_folder(folder, "PLAIT_HOME").chmod(OWNER_ONLY)
    return folder
