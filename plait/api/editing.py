"""Opens a model for `plait edit`, and checks each draft of it as `plait plan --model` would."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from plait.api.composition import App
from plait.api.model_files import SUFFIXES, compose_model, named_model
from plait.api.overrides import from_mapping, readable
from plait.api.planning import stored_model, training_alone
from plait.api.yaml_files import read_text
from plait.errors import InputError
from plait.ops.findings import Findings
from plait.ops.schema import validate
from plait.pipelines.models.model import Model
from plait.pipelines.models.named_code import TARGET
from plait.pipelines.models.templates import OWN_MODELS, PACKAGED_MODELS
from plait.pipelines.planning.code.modules import import_modules
from plait.pipelines.planning.code.own_imports import import_for_run
from plait.pipelines.planning.costing.memory_check import local_capacity
from plait.pipelines.planning.costing.report import cost_model
from plait.pipelines.planning.manifest import Manifest
from plait.pipelines.training.budget import GIB
from plait.services.editor import inspection
from plait.services.editor.commands import Conditions, combined, plan_command, run_command
from plait.services.editor.document import Document
from plait.services.editor.drafts import read_draft
from plait.services.runs import RunFinder

_NEW_MODEL = """\
width: 64
context: 64
vocab: null  # The tokenizer's size.

inputs:
  tokens: {dtype: int64, shape: [batch, time]}
  targets: {dtype: int64, shape: [batch, time]}

graph:
  embed: {op: embedding.token, in: tokens, config: {vocab_size: $vocab, d_model: $width}}
  head: {op: projection.linear, in: embed, config: {out_features: $vocab}}
  objective: {op: objective.language_model, in: [head, targets]}

outputs:
  logits: head
  loss: objective.loss
  accuracy: objective.accuracy
"""


class Editing:
    """A model in the editor, in the manifest that the overrides make."""

    def __init__(self, name: str, overrides: Sequence[str] = ()) -> None:
        for key in (o.lstrip("+~").partition("=")[0] for o in overrides):
            if key.partition(".")[0] == "model":
                hint = "name the model first, as in `plait edit llama`, and change it on the page"
                raise InputError("would not be in the file", place=key, hint=hint)
        self._app, self._overrides = App(), tuple(map(readable, overrides))
        self._manifest = cache(lambda overrides: self._app.compose(overrides).values)
        self._stored: Model | None = None
        self.document = self._open(name)

    def check(self, text: str, conditions: Conditions) -> dict[str, Any]:
        """As much as can be said of a draft. Its mistakes are part of that, and raise nothing."""
        overrides = tuple(combined(self._overrides, conditions.overrides()))
        found: dict[str, Any] = {"plan": plan_command(self.document.name, overrides), "faults": []}
        problems = Findings()
        with problems.attempt("model"), self._app.errors():
            self._inspect(text, overrides, found, problems)
        found["faults"] += inspection.describe_faults(problems)
        return found

    def _inspect(
        self, text: str, overrides: tuple[str, ...], found: dict[str, Any], problems: Findings
    ) -> None:
        values = self._manifest(overrides)
        backend, training = validate(Manifest, values).backend, training_alone(values, overrides)
        found["precision"] = training.precision
        if not (model := self._stored):
            config, found["parents"] = compose_model(text, Path(self.document.name), values)
            _refuse_module(self.document.name, config)
            if config.get("source"):
                hint = "to look at that model, give its name to `plait edit`"
                raise InputError("takes the place of this graph", place="model.source", hint=hint)
            model = read_draft(config, problems)
        graph, findings = inspection.compiled(model, training.precision)
        report = None
        if not findings.faults:
            with problems.attempt("model"):
                # With no capacity, it does not search for what would fit, which takes seconds.
                unlimited = training.model_copy(update={"memory_gb": None, "compile": False})
                report = cost_model(model, unlimited, backend)
        if report:
            own = local_capacity(backend, training.workers, probe=False).device
            room = int(training.memory_gb * GIB) if training.memory_gb else own
            found["totals"] = inspection.describe_totals(report, room)
        if not self._stored:
            (choice,) = from_mapping({"model": self.document.name}, sweep=False)
            found["run"] = run_command(choice, model, graph, overrides)._asdict()
        found["faults"] = inspection.describe_faults(findings, {*graph.layers})
        found["nodes"] = inspection.describe_nodes(findings, {*graph.layers}, report)
        found["settings"] = inspection.describe_settings(model)
        found["edits"] = [edit.kind for edit in model.edits]

    def _open(self, name: str) -> Document:
        manifest = validate(Manifest, self._manifest(self._overrides))
        source, revision = name, "main"
        if document := document_for(name):
            config = self._at_first_sight(document)
            if not config.get("source"):
                import_modules(manifest.imports)
                return document
            source, revision = config["source"], config.get("revision", revision)
        source = RunFinder(manifest.store, manifest.tracking.uri).model(source)
        import_for_run(source, instead=manifest.imports)
        presets = self._app.hydra.config_loader.get_group_options("model")
        self._stored = stored_model(source, presets, revision)
        if module := self._stored.module:
            _refuse_module(name, {TARGET: ", ".join(module.targets)})
        return Document(name, None, default=_as_yaml(self._stored))

    def _at_first_sight(self, document: Document) -> dict[str, Any]:
        """Enough of the file to tell its kind. One with mistakes opens, so as to be mended."""
        if not (document.path and document.exists):
            return {}
        text = read_text(document.path)
        try:
            with self._app.errors():
                config, _ = compose_model(text, document.path, self._manifest(self._overrides))
        except InputError as error:
            if error.place == "source":
                hint = "name the hub model, folder or run itself"
                raise InputError(f"{document.name} has no graph", hint=hint) from None
            return {}
        _refuse_module(document.name, config)
        return config


def document_for(name: str) -> Document | None:
    """By a path, which need not exist yet, or by a name in `conf/model`."""
    if (path := Path(name).expanduser()).suffix in SUFFIXES:
        if not (path.parent.is_dir() or path.parent == OWN_MODELS):
            raise InputError(f"there is no folder {path.parent}")
        in_group = path.suffix == ".yaml" and path.parent.resolve() == OWN_MODELS.resolve()
        return Document(path.stem if in_group else str(path), path, default=_NEW_MODEL)
    if file := named_model(name):
        return Document(name, file, packaged=file.resolve().is_relative_to(PACKAGED_MODELS))
    return None


def _refuse_module(name: str, config: dict[str, Any]) -> None:
    if TARGET in config:
        raise InputError(
            f"{name} is the torch module {config[TARGET]}, which has no graph to edit",
            hint="change its Python source, or start from a template: plait edit gpt",
        )


def _as_yaml(model: Model) -> str:
    sections = model.spec.model_dump(mode="json", exclude_defaults=True)
    whole = {**sections.pop("settings", {}), **sections}
    return yaml.safe_dump(whole, sort_keys=False, default_flow_style=None, width=120)
