"""Makes a process on any node see the project as the driver does, or says why it cannot."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from plait.credentials import Credential, learn
from plait.errors import InputError, PlaitError, StepError
from plait.ops.registry import register
from plait.pipelines.planning.code.modules import UserCode
from plait.pipelines.scheduling.execution import Task
from plait.pipelines.store import Store
from plait.pipelines.store.launches import PRESENCE_FILE
from plait.services.jobs.large_inputs import LargeInputs
from plait.services.jobs.workspace import enter_job
from plait.services.placement import Node, StepNeeds
from plait.services.privacy import NO_TELEMETRY, restore_home
from plait.services.processes import compile_caches
from plait.services.signals import listen_in_worker
from plait.services.versions import differences, own_versions, requirement

_SHARED_STORE = "set `store` or PLAIT_STORE to a folder that all nodes mount, or an s3:// URL"


@dataclass(frozen=True)
class NodeRequirements:
    """What every node must share with the driver."""

    versions: Mapping[str, str]
    store: Store
    install: str = field(default_factory=requirement)

    def verify(self) -> None:
        if found := differences(own_versions(), self.versions, "the driver"):
            hint = f"on all nodes, pip install '{self.install}'"
            raise InputError(f"{Node.here()} has {found}", hint=hint)
        if fault := self._store_fault():
            message = f"{Node.here()} cannot use {self.store.location}: {fault}"
            raise InputError(message, place="store", hint=_SHARED_STORE)

    def _store_fault(self) -> str | None:
        store = self.store
        try:
            if not store.volume.read(f"launches/{store.launch}/{PRESENCE_FILE}"):
                return "it lacks a file that the driver has just written"
            store.root.mkdir(parents=True, exist_ok=True)
        except (PlaitError, OSError) as error:
            return str(error)
        return None if os.access(store.root, os.W_OK) else f"it may not write to {store.root}"


@dataclass(frozen=True)
class RuntimeEnvironment:
    """The driver's folder, variables and modules, for a worker to take on."""

    folder: str
    variables: dict[str, str]
    paths: tuple[str, ...]
    code: UserCode
    credentials: Sequence[Credential]
    """Those in the manifests, which only the driver can tell from other values."""
    large_inputs: LargeInputs | None = None
    requirements: NodeRequirements | None = None
    """Checked before every step, since a node may have joined after the launch began."""

    def enter(self, threads: int) -> None:
        listen_in_worker()
        restore_home()
        os.environ.update(NO_TELEMETRY)
        learn(self.credentials)
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        enter_job()
        os.environ.update(self.variables, OMP_NUM_THREADS=str(threads))
        if "torch" in sys.modules:  # This worker has run a step before.
            from plait.backends.torch.internals import use_threads

            use_threads(threads)
        os.environ.update(compile_caches())
        if self.requirements:
            self.requirements.verify()
        sys.path += [path for path in self.paths if path not in sys.path]
        self.code.serve()
        self.code.load()


@dataclass(frozen=True)
class TaskSpec:
    """A task, with all that a fresh process needs in order to run it."""

    runtime: RuntimeEnvironment
    threads: int
    key: str
    payload: bytes
    """The task and the user's ops. It may hold classes that only `runtime` makes importable."""
    events: Any
    """The launch's `EventQueue`."""
    needs: StepNeeds

    def load(self) -> Task:
        self.runtime.enter(self.threads)
        if self.runtime.requirements:
            self.needs.verify()
        if self.runtime.large_inputs:
            self.runtime.large_inputs.fetch()
        sys.breakpointhook = _refuse_breakpoint
        task, ops = ray.cloudpickle.loads(self.payload)
        for declared in ops:
            register(declared)
        return task


def _refuse_breakpoint(*args: object, **options: object) -> None:
    """Going on would cache the step, and the launch that could stop in it would not run it."""
    caller = traceback.extract_stack(limit=2)[0]
    raise StepError(
        f"breakpoint() at {caller.filename}:{caller.lineno} cannot stop in a Ray worker",
        hint="run with cluster=none to debug there",
    )
