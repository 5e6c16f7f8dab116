"""Previews a manifest, or costs one model under a manifest's training settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from plait.api.composition import App
from plait.api.model_files import compose_model, model_file
from plait.api.sweeps import checked_trials
from plait.api.yaml_files import read_text
from plait.errors import InputError, located, suggest
from plait.ops.schema import validate
from plait.pipelines.data import hub
from plait.pipelines.huggingface.configs import model_from_config, read_model
from plait.pipelines.models.feed import check_context
from plait.pipelines.models.folder import MODEL_FILE, open_model
from plait.pipelines.models.model import Model
from plait.pipelines.models.named_code import TARGET
from plait.pipelines.models.templates import amended
from plait.pipelines.planning.code.own_imports import import_for_run
from plait.pipelines.planning.costing.presets import described
from plait.pipelines.planning.costing.report import Report, cost_model
from plait.pipelines.planning.manifest import Manifest
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.preview import Preview, preview
from plait.pipelines.scheduling.sweep_preview import SweepPreview, preview_sweep
from plait.pipelines.store.run_index import model_folder
from plait.pipelines.training.length import Length
from plait.pipelines.training.settings import Training
from plait.services import cluster
from plait.services.launch import open_store
from plait.services.runs import RunFinder


def preview_manifest(app: App, overrides: Sequence[str]) -> Preview:
    with app.lines_named(overrides):
        plan = compile_plan(app.compose(overrides))
    return preview(plan, open_store(plan), local=cluster.is_private(plan.manifest.cluster))


def preview_grid(app: App, overrides: Sequence[str]) -> SweepPreview:
    trials = checked_trials(app.compose_grid(overrides))
    return preview_sweep(trials, open_store(trials[0].plan))


def preview_model(app: App, name: str, overrides: Sequence[str]) -> Preview:
    presets = app.hydra.config_loader.get_group_options("model")
    own = [] if name in presets else [o for o in overrides if o.lstrip("+").startswith("model.")]
    chosen = [f"model={name}"] if name in presets else []
    values = app.compose([*chosen, *(o for o in overrides if o not in own)]).values
    manifest = validate(Manifest, values)
    stored = (
        name if name in presets else RunFinder(manifest.store, manifest.tracking.uri).model(name)
    )
    import_for_run(stored, instead=manifest.imports)
    if name in presets and TARGET in values["model"]:
        raise _needs_data(name)
    if name in presets and not (values["model"].get("graph") or values["model"].get("source")):
        raise InputError(f"{name} has no graph", place="--model", hint="set model.source")
    if name in presets and values["model"].get("source"):
        changes = {key: value for key, value in values["model"].items() if value is not None}
        source, revision = changes.pop("source"), changes.pop("revision", "main")
        model = _changed(stored_model(source, presets, revision), changes)
    elif name in presets:
        model = described(values["model"])
    else:
        with app.errors():
            if file := model_file(name):
                config, _ = compose_model(read_text(file), file, values)
                if TARGET in config:
                    raise _needs_data(name)
                model = described(config)
            else:
                model = stored_model(stored, presets)
            changes = OmegaConf.from_dotlist([o.lstrip("+") for o in own]).get("model")
            model = _changed(model, cast(Any, OmegaConf.to_container(changes))) if own else model

    training = training_alone(values, overrides)
    check_context(model, training.context, "train.context")
    training.check_shares(manifest.backend)
    report = cost_model(model, training, manifest.backend)
    if any(o.lstrip("+").startswith(("train.steps=", "train.tokens=")) for o in overrides):
        report = replace(report, length=_full_rows(report, training))
    return Preview({}, report)


def _needs_data(name: str) -> InputError:
    cause = f"{name} is a torch module, whose inputs and sizes come from the data"
    return InputError(cause, place="--model", hint=f"run plait plan model={name}")


def training_alone(values: Mapping[str, Any], overrides: Sequence[str]) -> Training:
    """Each worker's batch is one micro-batch, by default of one row, unless a size is given."""
    training = validate(Training, values.get("train"), "train")
    if any(o.lstrip("+").startswith(("train.batch_size=", "experiment=")) for o in overrides):
        return training
    rows = (training.fixed_micro_batch or 1) * training.workers
    return training.model_copy(update={"batch_size": rows})


def _full_rows(report: Report, training: Training) -> Length | None:
    """With no data, every row is taken to be as long as the one that was costed."""
    if training.epochs or (training.tokens and report.unit != "token"):
        return None
    sizes = (n for name, n in report.sizes.items() if name == "time" and report.unit == "token")
    row = Fraction(next(sizes, 1))
    return Length.by_means(training, f"{report.unit}s", {"": row}, {})


def _changed(model: Model, changes: dict[str, Any]) -> Model:
    for key in changes.keys() - model.spec.settings.keys():
        hint = suggest(key, model.spec.settings)
        raise InputError("the model has no such setting", place=f"model.{key}", hint=hint)
    return model.model_copy(update={"spec": amended(model.spec, changes)})


def stored_model(name: str, presets: Sequence[str], revision: str = "main") -> Model:
    """From a config.json, a folder, a run id or a hub name. No weights are read."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix == ".json":
        with located(name):
            return model_from_config(hub.resolve(str(path.parent)).read_json(path.name))
    if not path.exists() and path.suffix in (".yaml", ".yml", ".json"):
        raise hub.no_such_path(name)
    folder = model_folder(name)
    try:
        repository = hub.resolve(folder, revision)
    except InputError as error:
        error.hint = suggest(name, presets) if "/" not in name else error.hint
        raise
    if MODEL_FILE in repository.files:
        return open_model(repository.fetch(MODEL_FILE).parent).type
    return read_model(repository)
