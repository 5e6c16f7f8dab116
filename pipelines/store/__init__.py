"""The store: a folder or an object store's URL, in which an artifact appears whole or not at all.

artifacts/KEY/      a step's files, and the record that lists them
latest/KEY.json     where a step's newest artifact is, if an earlier one has its key's folder
checkpoints/KEY/    what an unfinished step has saved
shards/KEY/         the shards that an unfinished step has made
indexes/KEY-*.json  where an artifact has each chunk that a later step may reuse
bases/DIGEST.json   which artifact has a file of weights that later models share
leases/KEY          who is making it
launches/ID/        a running launch's heartbeat, and the keys that it needs
runs/ID.json        where a run's artifacts are
uploads/            large inputs of jobs, and models from MLflow, by digest
found/              runs that were found in MLflow, for the other nodes
origins/KEY.json    what those checkpoints are the training of
courses/KEY-*.json  what decides a training's updates, so that others can go on from its checkpoints
keys/, spool/       each step's latest keys; what MLflow has yet to be told
"""

from __future__ import annotations

import os
from pathlib import Path

from plait.credentials import redact
from plait.errors import InputError
from plait.pipelines.store.folder import Store
from plait.pipelines.store.home import home
from plait.pipelines.store.record import Record, inventory
from plait.pipelines.store.remote import RemoteStore
from plait.pipelines.store.volume import OBJECT_STORES

__all__ = ["Record", "Store", "inventory", "store_at"]


def store_at(location: str | None = None) -> Store:
    """By default PLAIT_STORE, or else the folder `store` in PLAIT_HOME."""
    location = location or os.environ.get("PLAIT_STORE") or str(home() / "store")
    location = location.removeprefix("file://")
    if "://" not in location:
        return Store(str(Path(location).expanduser().absolute()))
    if redact(location) != location:
        raise InputError(
            f"{location} holds a credential, and a store's URL is recorded with every run",
            place="store",
            hint="give credentials in the environment, such as in AWS_SECRET_ACCESS_KEY",
        )
    if location.partition("://")[0] not in OBJECT_STORES:
        raise InputError(
            f"{location} has no atomic way to create a file, so two launches could take one step",
            place="store",
            hint="use a folder, which may be mounted, or an s3://, gs:// or abfs:// URL",
        )
    return RemoteStore(location.rstrip("/"))
