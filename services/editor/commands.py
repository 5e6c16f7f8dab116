"""The commands that the editor shows: the one that trains a model, and the one that costs it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from plait.ops.graph import Graph
from plait.ops.schema import Config
from plait.ops.types import Precision
from plait.pipelines.models.model import Model

_YOUR_DATA = "Put your labelled rows in place of ROWS.csv, with the columns text and label."


class Conditions(Config):
    """What the page lets one choose of a training. None leaves the manifest's."""

    gpu_memory: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    precision: Precision | None = None
    rows: PositiveInt | None = None

    def overrides(self) -> list[str]:
        chosen = {
            "backend": self.gpu_memory and "cuda",
            "train.memory_gb": self.gpu_memory and f"{self.gpu_memory:g}",
            "train.precision": self.precision,
            "train.batch_size": self.rows,
        }
        return [f"{key}={value}" for key, value in chosen.items() if value]


class Command(NamedTuple):
    """A line for the shell, if there is one, and what else to know."""

    line: str
    note: str = ""


def combined(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The overrides of both, with the second's where they have the same key."""
    return list({_key(override): override for override in (*first, *second)}.values())


def plan_command(name: str, overrides: Sequence[str]) -> str:
    return shlex.join(["plait", "plan", "--model", name, *overrides])


def run_command(choice: str, model: Model, graph: Graph, overrides: Sequence[str]) -> Command:
    """`choice` is the override that names the model.

    It trains on packaged data that fits the model's inputs, unless the overrides choose other data.
    """
    keys = {*map(_key, overrides)}
    data = [] if keys & {"experiment", "pipeline", "data"} else _data_for(model, graph)
    if data is None and "loss" not in model.spec.outputs:
        return Command("", "To be trained, a model needs an output named loss.")
    if data is None:
        return Command(
            "",
            f"No packaged data has the columns {', '.join(model.columns.values())}. "
            "Name an experiment that does: plait edit MODEL experiment=NAME",
        )
    words = combined([choice, *data], overrides)
    note = _YOUR_DATA if "data.path=ROWS.csv" in words else ""
    return Command(shlex.join(["plait", "run", *words]), note)


def _data_for(model: Model, graph: Graph) -> list[str] | None:
    shapes = {model.columns[name]: value.shape for name, value in graph.inputs.items()}
    columns, settings = shapes.keys(), model.spec.settings
    has_loss = "loss" in model.spec.outputs
    if "tokens" in columns and columns <= {"tokens", "mask", "label"}:
        trainable = has_loss or model.spec.body_outputs
        return ["experiment=classify", "data.path=ROWS.csv"] if trainable else None
    if not has_loss:
        return None
    if "tokens" in columns and columns <= {"tokens", "mask", "targets"}:
        return []
    if columns == {"audio", "label"}:
        rate = [f"data.sample_rate={settings['sample_rate']}"] if "sample_rate" in settings else []
        return ["pipeline=audio_classifier", "data=whistles", *rate]
    if columns == {"times", "times_mask"} and "horizon" in settings:
        return ["experiment=hawkes", f"data.spec.horizon={settings['horizon']}"]
    match shapes.get("image"):
        case (_, int(channels), int(size), _) if columns <= {"image", "label"}:
            images = ["data=digits", f"data.channels={channels}", f"data.size={size}"]
            pipeline = "diffusion" if "unet" in model.spec.definitions else "image_classifier"
            unlabelled = [] if "label" in columns else ["data.label=null"]
            return [f"pipeline={pipeline}", *images, *unlabelled]
    return None


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]
