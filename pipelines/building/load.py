"""The step that binds a file's tensors to a model's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from plait.errors import InputError
from plait.ops.lazy import Weight, wide_dtype
from plait.ops.patterns import covers
from plait.ops.sizes import shapes_differ, show
from plait.pipelines.artifacts import Artifact, ArtifactType
from plait.pipelines.building.build import Build
from plait.pipelines.context import Context, Setting
from plait.pipelines.data import hub
from plait.pipelines.files import files_among
from plait.pipelines.huggingface.configs import CONFIG_FILE
from plait.pipelines.huggingface.families import FAMILIES
from plait.pipelines.huggingface.heads import labels_of, unnamed
from plait.pipelines.huggingface.weights import under_our_names
from plait.pipelines.models.edits.editing import Edited, checked, store
from plait.pipelines.models.folder import MODEL_FILE, WEIGHTS_FILE, open_model, weights_of
from plait.pipelines.models.heads import HEAD
from plait.pipelines.models.model import Model
from plait.pipelines.models.saved import Saved, verify
from plait.pipelines.models.tensors import Tensors, files_with_index, listed, renamed, tensor_files
from plait.pipelines.models.trained_on import inherit
from plait.pipelines.models.weights import weight_files
from plait.pipelines.step import Step, step
from plait.pipelines.store.run_index import model_folder


@step("model.load")
class Load(Step):
    """Bind a file's tensors to a model's parameters by name. Without a model, import one.

    Beside a config.json of a family that Plait knows, transformers' names are understood.
    """

    version = 3
    runs = ("source",)

    source: str
    revision: str = "main"
    file: str = WEIGHTS_FILE
    rename: dict[str, str] = Field(default_factory=dict)
    """From the file's scopes to the model's. Each `*` carries one segment across."""
    strict: bool = True

    def identity(self, inputs: Mapping[str, ArtifactType]) -> dict[str, Any]:
        if "model" not in inputs:
            return self._import().identity(inputs)
        repository, file = self._locate()
        contents = repository.identity([*_tensor_files(repository, file), CONFIG_FILE])
        return {**self.model_dump(mode="json", exclude={"revision"}), "source": contents}

    def reads(self) -> list[Path]:
        path = Path(self.source).expanduser()
        if path.is_dir() and self.file == WEIGHTS_FILE:  # Without `model`, it imports all of it.
            return Build(source=self.source).reads()
        folder = path.parent if path.is_file() else path
        if not path.exists():
            return []
        return files_among(folder, [*files_with_index(*self._locate()), CONFIG_FILE])

    def check(self, setting: Setting, model: Model | None = None) -> Model:
        if model is None:
            return self._import().check(setting)
        repository, file = self._locate()
        _tensor_files(repository, file)
        if repository.commit is None:  # A hub's weights are not downloaded for a check.
            self._bind(model, self._tensors(model))
        return checked(model)

    def run(self, context: Context, model: Artifact[Model] | None = None) -> Model:
        if model is None:
            return self._import().run(context)
        tensors, arrays = self._tensors(model.type), weights_of(model)
        bound = self._bind(model.type, tensors)
        if kept := [name for name in arrays if name not in bound]:
            context.note(f"not in the file, and left as they were: {listed(kept)}")
        if unused := sorted(tensors.keys() - set(bound.values())):
            context.note(f"in the file, but not used: {listed(unused)}")
        for name, theirs in bound.items():
            found, dtype = tensors[theirs], wide_dtype(arrays[name])
            if wide_dtype(found).kind != dtype.kind:
                raise InputError(f"{theirs} is {found.dtype}, but {name} is {dtype}")
            arrays[name] = found if wide_dtype(found) == dtype else np.asarray(found, dtype)
        loaded = store(context, model, Edited(model.type, list(bound)), arrays)
        inherit(context.output, self._locate()[0])
        return loaded

    def _import(self) -> Build:
        if given := self.model_fields_set - {"source", "revision"}:
            raise InputError(f"{min(given)} needs the input `model`, to bind the tensors to")
        return Build(source=self.source, revision=self.revision)

    def _locate(self) -> tuple[hub.Repository, str]:
        if (path := Path(self.source).expanduser()).is_file():
            return hub.resolve(str(path.absolute().parent)), path.name
        return hub.resolve(model_folder(self.source), self.revision), self.file

    def _tensors(self, model: Model) -> Mapping[str, Weight]:
        repository, file = self._locate()
        if _is_plaits(repository, file):
            return Saved(repository, in_store=model_folder(self.source) != self.source).tensors()
        verify(Path(repository.name), [file] if repository.commit is None else [])
        stored = Tensors(repository, file)
        if not (family := FAMILIES.get(str(repository.read_json(CONFIG_FILE).get("model_type")))):
            return stored
        # `rename` has the first say, and the family's names are for what it leaves.
        graph = model.graph(training=True)
        own = {n: stored[n] for n in stored if n in graph.variables or renamed(n, self.rename)}
        taken = {renamed(name, self.rename) or name for name in own}
        wanted = [name for name in graph.variables if name not in taken]
        rest = {name: stored[name] for name in stored if name not in own}
        return own | under_our_names(family, graph, rest, wanted)

    def _bind(self, model: Model, tensors: Mapping[str, Weight]) -> dict[str, str]:
        """The file's name for each variable that it has."""
        for scope in self.rename:
            if not any(renamed(theirs, {scope: "x"}) for theirs in tensors):
                raise InputError(f"rename: {scope!r} matches no tensor of {self.source}")
        names: dict[str, str] = {}
        for theirs in tensors:
            if names.setdefault(name := renamed(theirs, self.rename) or theirs, theirs) != theirs:
                raise InputError(f"rename makes {name} of both {names[name]} and {theirs}")
        variables = model.graph(training=True).variables
        bound = {name: theirs for name, theirs in names.items() if name in variables}
        faults = [
            f"{theirs} is {show(tensors[theirs].shape)}, not {show(variables[name].value.shape)}"
            for name, theirs in bound.items()
            if shapes_differ(tensors[theirs].shape, variables[name].value.shape)
        ]
        if self.strict or not bound:
            missing = [name for name in variables if name not in names]
            unused = [theirs for name, theirs in names.items() if name not in variables]
            faults += [f"it lacks {', '.join(missing)}"] if missing else []
            faults += [f"nothing takes {', '.join(unused)}"] if unused else []
        if faults:
            raise InputError(
                f"{self.source} does not fit the model: {'; '.join(faults)}",
                hint="`rename` maps names, and strict=false lets some be missing or unused",
            )
        if model.labels and any(covers(HEAD, name) for name in bound):
            self._check_classes(model.labels)
        return bound

    @property
    def _renames_head(self) -> bool:
        return any(covers(HEAD, scope) for scope in self.rename.values())

    def _check_classes(self, labels: tuple[str, ...]) -> None:
        """A head's rows are bound by position, so they must be for the same classes in order."""
        repository, _ = self._locate()
        config, theirs = repository.read_json(CONFIG_FILE), None
        if MODEL_FILE in repository.files:
            theirs = open_model(repository.fetch(MODEL_FILE).parent).type.labels
        elif "id2label" in config and not self._renames_head:
            theirs = labels_of(config)
        if theirs and theirs not in (labels, unnamed(len(labels))):
            raise InputError(
                f"the head of {self.source} is for the classes {list(theirs[:20])}, but the "
                f"model's are {list(labels[:20])}",
                hint="model.source matches classes by name; to load all but the head, set "
                "rename={head: unused} and strict=false",
            )


def _is_plaits(repository: hub.Repository, file: str) -> bool:
    return MODEL_FILE in repository.files and file == WEIGHTS_FILE


def _tensor_files(repository: hub.Repository, file: str) -> list[str]:
    if _is_plaits(repository, file):
        return weight_files(repository.files)
    return tensor_files(repository, file)
