"""Writes a model as a folder that PyTorch alone can run: `model.py`, its weights and tokenizer."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.backends.torch.export.source import Export, export_source
from plait.ops.lazy import Weights, widened
from plait.ops.passes import select
from plait.pipelines.building.locating import Source
from plait.pipelines.huggingface.tokenizer import exported_codec
from plait.pipelines.models.folder import WEIGHTS_FILE
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import write_arrays

SOURCE_FILE, LABELS_FILE = "model.py", "labels.json"


def export_standalone(source: Source, folder: Path) -> None:
    model = source.model()
    if model.module:  # Its source is the user's own.
        state = model.module.with_weights(source.weights(model)).state_dict()
        write_arrays(folder / WEIGHTS_FILE, {name: x.numpy() for name, x in state.items()})
    else:
        export = standalone(model, source.weights(model))
        (folder / SOURCE_FILE).write_text(export.source, "utf-8")
        write_arrays(folder / WEIGHTS_FILE, export.arrays)
    if source.codec:
        exported_codec(model, source.codec).save(folder)
    if model.labels:
        (folder / LABELS_FILE).write_text(json.dumps(model.labels, indent=2) + "\n", "utf-8")


def torch_module(source: Source) -> Any:
    """The user's own module, or else what the exported `load()` gives."""
    if (model := source.model()).module:
        return model.module.with_weights(source.weights(model))
    with TemporaryDirectory(prefix="plait-") as folder:
        export_standalone(source, Path(folder))
        spec = importlib.util.spec_from_file_location("plait_export", Path(folder, SOURCE_FILE))
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.load()


def standalone(model: Model, weights: Weights) -> Export:
    """A model that has logits gives just those, and so takes no targets."""
    graph = model.graph()
    outputs = ["logits"] if "logits" in graph.outputs else graph.outputs
    arrays = {name: widened(weight) for name, weight in weights.items()}
    return export_source(select(graph, outputs), arrays, WEIGHTS_FILE)
