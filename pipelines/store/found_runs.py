"""Copies of runs that were found in MLflow or in another store.

They are in PLAIT_HOME, and for the other nodes in the launch's store too. None becomes `last`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Literal, TypeAlias

from plait.pipelines.store import Store, store_at
from plait.pipelines.store.home import home, writable_home
from plait.pipelines.store.runs import RunResult
from plait.pipelines.store.uploads import Upload
from plait.pipelines.store.volume import Volume

Part: TypeAlias = Literal["model", "checkpoint"]
"""The model that a run scored, or its final checkpoint."""


def places() -> list[Volume]:
    return [Volume(f"{location}/found") for location in (home(), store_at().location)]


def keep_copy(run: RunResult, store: Store | None) -> None:
    for volume in _writable(store):
        volume.write(f"found/runs/{run.run_id}.json", run.to_json())


def keep_files(run_id: str, part: Part, upload: Upload) -> None:
    for volume in _writable(store_at(upload.store)):
        volume.write(f"found/{part}/{run_id}.json", upload.model_dump())


def files_of(run_id: str, part: Part) -> Path | None:
    """A local folder, if that part of the run has been downloaded and not pruned since."""
    for volume in places():
        fields = volume.read_if_whole(f"{part}/{run_id}.json")
        if fields and (upload := Upload.model_validate(fields)).files():
            return upload.folder()
    return None


def _writable(store: Store | None) -> list[Volume]:
    return [Volume(str(writable_home())), *([store.volume] if store else [])]
