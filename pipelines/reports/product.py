"""The files of a run's model, and how that model is to be used."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.artifacts import digest_json
from plait.pipelines.data.task import token_columns
from plait.pipelines.data.types import Dataset
from plait.pipelines.evaluation.bench import Evaluate
from plait.pipelines.files import write_text
from plait.pipelines.inference.prediction import Usage
from plait.pipelines.models.folder import INHERITED_FILES, MODEL_FILE
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import weight_files
from plait.pipelines.planning.costing.page import report_page
from plait.pipelines.planning.costing.report import cost_model
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.scheduling.trial import Trial
from plait.pipelines.store.home import home
from plait.pipelines.store.remote import fetch
from plait.pipelines.store.run_model import BEST, RunModel
from plait.pipelines.training.settings import Training


def check_registration(plan: Plan) -> None:
    """Refuse `tracking.register_as` now, rather than find nothing to register at the end."""
    if not plan.manifest.tracking.register_as:
        return
    model = plan.model
    if not model and any(isinstance(made, Model) for made in plan.types.values()):
        raise InputError(
            "the pipeline makes several models, and none is its result",
            place="tracking.register_as",
            hint="give the name `bench` to the step that scores the one to register",
        )
    if not (model and _data_step(plan, model)):
        raise InputError("the pipeline trains or scores no model", place="tracking.register_as")


@dataclass(frozen=True)
class Product:
    """The run's model, once it is made."""

    trial: Trial
    origin: RunModel
    model: Model

    @staticmethod
    def of(trial: Trial) -> Product | None:
        """None until the step that makes it is done."""
        origin = trial.result.model
        if not (origin and origin.step in trial.records):
            return None
        model = trial.records[origin.step].type
        product = Product(trial, origin, model) if isinstance(model, Model) else None
        # A run that was to score its best checkpoint may have failed for want of one.
        return product if product and product.files else None

    @property
    def step(self) -> str:
        return self.origin.step

    @property
    def training(self) -> PlannedStep | None:
        """The latest training that went into it."""
        return _training(self.trial.plan, self.origin)

    @property
    def data(self) -> Dataset | None:
        name = _data_step(self.trial.plan, self.origin) or ""
        record = self.trial.records.get(name)
        found = record.type if record else self.trial.plan.types.get(name)
        return found if isinstance(found, Dataset) else None

    @property
    def files(self) -> dict[str, str]:
        """Where each file of a model's folder is in the artifact: at the checkpoint scored."""
        stored = self.trial.records[self.step].files
        folder = f"{BEST}/" if self.origin.checkpoint == "best" else ""
        inside = (name.removeprefix(folder) for name in stored if name.startswith(folder))
        names = (MODEL_FILE, *weight_files(inside), *INHERITED_FILES)
        return {name: folder + name for name in names if folder + name in stored}

    @property
    def digest(self) -> str:
        stored = self.trial.records[self.step].files
        return digest_json({name: stored[path][1] for name, path in self.files.items()})[:32]

    def fetch(self, name: str) -> Path:
        """One of `files`, on this machine."""
        return fetch(f"{self.trial.result.steps[self.step].path}/{self.files[name]}")

    def usage(self) -> Usage:
        data, imports = self.data, self.trial.plan.manifest.imports
        if not (data and data.tokenizer):
            return Usage(framing=self.model.framing, imports=imports)
        pads = (data.padding[name] for name, how in token_columns(data).items() if how.pad is None)
        pad_id = next(pads, 0)
        return Usage(framing=data.framing, pad_to=data.pad_to, pad_id=pad_id, imports=imports)

    def page(self) -> str:
        """Costing takes a moment that a cached rerun should not, so the page is kept."""
        plan, planned = self.trial.plan, self.training
        settings = planned.step if planned and planned.name == self.step else None
        training = settings if isinstance(settings, Training) else None
        backend = planned.setting.backend if planned else plan.manifest.backend
        key = [self.trial.records[self.step].key, plan.name, repr(training), backend.label]
        if not (path := home() / "pages" / f"{digest_json(key)[:32]}.html").exists():
            report = cost_model(self.model, training, backend, self.data)
            write_text(path, report_page(report, plan.name))
        return path.read_text("utf-8")


def _training(plan: Plan, model: RunModel) -> PlannedStep | None:
    steps = (plan.steps[name] for name in model.lineage)
    return next((planned for planned in steps if isinstance(planned.step, Training)), None)


def _data_step(plan: Plan, model: RunModel) -> str | None:
    """The one that the model was trained on, or else scored on."""
    later = (plan.steps[name] for name in plan.dependents[model.step])
    benchmark = next((planned for planned in later if isinstance(planned.step, Evaluate)), None)
    user = _training(plan, model) or benchmark
    return user.inputs.get("data") if user else None
