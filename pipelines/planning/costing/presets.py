"""A model that stands alone, with no data to tell its sizes."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from plait.ops.assembly import refuse_unused_settings
from plait.ops.expressions import mentioned
from plait.ops.schema import validate
from plait.ops.spec import ModelSpec
from plait.pipelines.models.model import Model
from plait.pipelines.models.templates import template
from plait.pipelines.planning.costing.report import Report, cost_model
from plait.pipelines.training.settings import Training


def described(config: Mapping[str, Any]) -> Model:
    """From a manifest's `model` section."""
    model = standing_alone(config)
    refuse_unused_settings(model.spec, "model", allowed=["context"])
    return model


def standing_alone(config: Mapping[str, Any]) -> Model:
    own = {key: value for key, value in config.items() if key not in ("source", "revision")}
    spec = validate(ModelSpec, own, "model")
    from_data = {"vocab", "classes"} & mentioned(spec.model_dump())
    return Model(spec=spec, sizes=dict.fromkeys(sorted(from_data)))


def cost_packaged(name: str) -> Report | None:
    """A packaged model under the default settings, or None if it takes Hydra to tell which it is.

    Starting Hydra would take longer than costing the largest preset.
    """
    packaged, own = Path(str(files("plait.conf"))), Path("conf")
    if own.is_dir() and not own.samefile(packaged):
        return None
    if name not in (file.stem for file in (packaged / "model").glob("*.yaml")):
        return None
    config = template(name)
    return (
        cost_model(described(config), Training(steps=1, batch_size=1, eval_every=1))
        if "graph" in config
        else None
    )
