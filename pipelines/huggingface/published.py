"""Reads a model's folder or hub repository as transformers stores it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from plait.errors import located
from plait.ops.lazy import Weights
from plait.pipelines.data import hub
from plait.pipelines.huggingface.configs import GENERATION_FILE, read_model, stop_ids
from plait.pipelines.huggingface.families import FAMILIES
from plait.pipelines.huggingface.generation_config import own_settings
from plait.pipelines.huggingface.image_processor import PROCESSOR_FILE
from plait.pipelines.huggingface.sentence_transformers import FILES, MODULES_FILE, as_embedder
from plait.pipelines.huggingface.weights import from_checkpoint
from plait.pipelines.models.heads import head_nodes
from plait.pipelines.models.model import Lineage, Model
from plait.pipelines.models.saved import Note
from plait.pipelines.models.tensors import Tensors, files_with_index, listed
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.load import COMPANIONS, has_tokenizer, load_codec


@dataclass(frozen=True)
class Published:
    """A model as transformers stores it. It is read by the same methods as a `Saved` one."""

    repository: hub.Repository

    def model(self, *, new_head: bool = False) -> Model:
        """With `new_head`, only its body need be one that Plait implements."""
        repository = self.repository
        model = read_model(repository, new_head=new_head)
        assert model.lineage
        generation = repository.read_json(GENERATION_FILE)
        lineage = Lineage(
            family=model.lineage.family,
            stops=stop_ids(generation) or model.lineage.stops,
            generation=own_settings(generation),
            labels=model.labels,
            source=repository.name if repository.commit else str(Path(repository.name).resolve()),
            commit=repository.commit,
        )
        if MODULES_FILE in repository.files and not (new_head or model.has_head):
            model = as_embedder(model, repository, self.codec)
        tokenizer = self.codec.type if self.codec else None
        return model.model_copy(update={"lineage": lineage, "tokenizer": tokenizer})

    def weights(
        self, model: Model, *, head: bool = True, note: Note = lambda text: None
    ) -> Weights:
        assert model.lineage
        family, stored = FAMILIES[model.lineage.family], Tensors(self.repository)
        new = set() if head else head_nodes(model.spec)
        with located(self.repository.name):
            weights, others = from_checkpoint(family, model.graph(), stored, new)
        if others:
            note(f"not used, as they belong to another head: {listed(others, 3)}")
        return weights

    @cached_property
    def codec(self) -> Codec | None:
        return load_codec(self.repository) if has_tokenizer(self.repository) else None

    def files(self) -> list[str]:
        settings = (GENERATION_FILE, PROCESSOR_FILE, "tokenizer.json", *COMPANIONS, *FILES)
        return [*files_with_index(self.repository), *settings]
