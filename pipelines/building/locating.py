"""Finds a model by run id, folder or hub name."""

from __future__ import annotations

from typing import TypeAlias

from plait.pipelines.data import hub
from plait.pipelines.huggingface.published import Published
from plait.pipelines.models.folder import MODEL_FILE
from plait.pipelines.models.saved import Saved
from plait.pipelines.store.run_index import model_folder

Source: TypeAlias = Saved | Published


def locate(name: str, revision: str = "main") -> Source:
    """`name` is a run id, which stands for the model that it scored, a folder or a hub name."""
    folder = model_folder(name)
    repository = hub.resolve(folder, revision)
    if MODEL_FILE in repository.files:
        return Saved(repository, in_store=folder != name)
    return Published(repository)
