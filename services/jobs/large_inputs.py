"""A job's files that are too large for Ray to carry, and that go by way of the store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.planning.local_files import step_files
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.store import Store
from plait.pipelines.store.uploads import Upload
from plait.pipelines.store.volume import StoreError

FILE = ".plait-upload.json"
SHARED_STORE = "set `store` or PLAIT_STORE to an s3:// URL, or a folder, that the cluster uses too"


def fetch_all() -> Upload | None:
    """Into the job's folder, for its driver, which checks and keys every step."""
    if not Path(FILE).is_file():
        return None
    upload = Upload.model_validate_json(Path(FILE).read_bytes())
    try:
        upload.link_into(Path.cwd())
    except (InputError, StoreError) as error:
        cause = f"the cluster cannot get the job's large files: {error.message}"
        raise InputError(cause, place="store", hint=SHARED_STORE) from None
    return upload


@dataclass(frozen=True)
class LargeInputs:
    """A node fetches only those that its step reads."""

    upload: Upload
    names: frozenset[str]
    included: frozenset[str]
    """Those that no step says that it reads, and that any therefore may."""

    @staticmethod
    def of_job(plans: Sequence[Plan], store: Store) -> LargeInputs | None:
        if not (upload := fetch_all()):
            return None
        store.pin(upload.key)
        names = frozenset(upload.files())
        read = (_read_by(planned) for plan in plans for planned in plan.steps.values())
        return LargeInputs(upload, names, names.difference(*read))

    def for_step(self, planned: PlannedStep) -> LargeInputs:
        return replace(self, names=self.names & _read_by(planned) | self.included)

    def fetch(self) -> None:
        if self.names:
            self.upload.link_into(Path.cwd(), self.names)


def _read_by(planned: PlannedStep) -> set[str]:
    return {os.path.normpath(file) for file in step_files(planned)}
