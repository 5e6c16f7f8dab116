"""Reads a model in Plait's own format, held to the digests recorded as it was written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from plait.ops.graph import Variable
from plait.ops.lazy import Weights
from plait.pipelines.artifacts import RECORD_FILE
from plait.pipelines.data import hub
from plait.pipelines.data.types import TOKENIZER_FILES
from plait.pipelines.models.folder import INHERITED_FILES, MODEL_FILE, open_model
from plait.pipelines.models.heads import head_nodes
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import open_weights, weight_files
from plait.pipelines.store.digests import known_digest
from plait.pipelines.store.formats import Damaged, read_json
from plait.pipelines.tokenization.codec import Codec

Note: TypeAlias = Callable[[str], None]

# An artifact's, a checkpoint's and a logged model's. Each lists digests under `files`.
_RECORDS = (RECORD_FILE, "checkpoint.json", "usage.json")


@dataclass(frozen=True)
class Saved:
    """A model in Plait's own format."""

    repository: hub.Repository
    in_store: bool = False
    """Whether it is a run's, so that a model made of it may share its files."""

    @property
    def _folder(self) -> Path:
        return self.repository.fetch(MODEL_FILE).parent

    def model(self, *, new_head: bool = False) -> Model:
        verify(self._folder, [MODEL_FILE])
        return open_model(self._folder).type.plain()

    def weights(
        self, model: Model, *, head: bool = True, note: Note = lambda text: None
    ) -> Weights:
        """Without `head`, those of the head of `model` are left out."""
        weights = self.tensors(self.model().graph(training=True).variables)
        new = set() if head else head_nodes(model.spec)
        own = model.module.variables if model.module else ()
        return {n: w for n, w in weights.items() if n in own or n.split(".")[0] not in new}

    def tensors(self, variables: Mapping[str, Variable] | None = None) -> Weights:
        files = [self.repository.fetch(name) for name in weight_files(self.repository.files)]
        verify(self._folder, [file.name for file in files])
        return open_weights(self._folder, variables, shared=self.in_store)

    @cached_property
    def codec(self) -> Codec | None:
        files = [self.repository.fetch(f) for f in TOKENIZER_FILES if f in self.repository.files]
        verify(self._folder, TOKENIZER_FILES)
        return Codec.open(self._folder) if files else None

    def files(self) -> list[str]:
        """Those of the repository that it may read."""
        return [MODEL_FILE, *weight_files(self.repository.files), *INHERITED_FILES]


def verify(folder: Path, names: Iterable[str]) -> None:
    """A folder with no record, such as one that a user put together, is taken as it is."""
    holders = [folder, folder.parent] if folder.name == "best" else [folder]
    records = (holder / name for holder in holders for name in _RECORDS)
    if not (record := next((path for path in records if path.is_file()), None)):
        return
    listed = read_json(record).get("files", {})
    for file in (folder / name for name in names):
        entry = listed.get(file.relative_to(record.parent).as_posix())
        digest = entry[1] if isinstance(entry, list) else entry  # An artifact has sizes too.
        if digest and not (file.is_file() and known_digest(file) == digest):
            raise Damaged(
                f"{file} is not as it was written: its digest differs from that in {record.name}",
                hint="restore it or, to use it as it is, copy the folder without that record",
            )
